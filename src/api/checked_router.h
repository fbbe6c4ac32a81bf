// The checks of a router, for route(), compute_logits() and whole blocks.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "api/argument.h"
#include "moesaic/route.h"
#include "route/call.h"
#include "route/product.h"

namespace moesaic {

constexpr std::initializer_list<DType> kLogitTypes{DType::kFp32, DType::kBf16, DType::kFp16};

// A call with the router's settings alone. `source` is the argument that has the experts and the device.
routing::Call checked_settings(const Router& router, std::string_view source, int64_t num_experts,
                               Device device);

// A product with the router's weight and bias alone.
routing::Product checked_product(const Router& router);

// Completes one, but for its outputs.
void add_tokens(routing::Product& product, const StridedMatrix& x, int num_tokens);

routing::ExpertValues along_last_axis(const TensorView& view);

// On whichever device. Each needs at least one token.
void run_product(const routing::Product& product, Device device, Stream stream);
void run_router(const routing::Call& call, Device device, Stream stream);

}  // namespace moesaic

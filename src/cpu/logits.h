// A router's product on the CPU. A token's bits depend on nothing else in its batch.
#pragma once

#include "route/product.h"

namespace moesaic::cpu {

void compute_logits(const routing::Product& product);

}  // namespace moesaic::cpu

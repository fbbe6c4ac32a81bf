// What a layer's launch is given, in place of ids and weights, if it is to route for itself.
#pragma once

#include "plan/block_plan.h"
#include "route/call.h"
#include "route/product.h"

namespace moesaic::routing {

// Neither the logits nor the slots have an address here: the launch has its own memory for them.
struct InLaunch {
  Product product{};
  Call call{};
  LogitTile tile{};
};

}  // namespace moesaic::routing

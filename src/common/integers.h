// Integer helpers. Like every constexpr function here, they serve host and device alike.
#pragma once

#include <type_traits>

namespace moesaic {

template <class Int>
constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class Int>
constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace moesaic

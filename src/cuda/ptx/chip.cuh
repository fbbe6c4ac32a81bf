// Which chip's code is being compiled, for where ptxas treats the same source differently.
#pragma once

namespace moesaic::ptx {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr bool kIsBlackwell = true;
#else
constexpr bool kIsBlackwell = false;
#endif

}  // namespace moesaic::ptx

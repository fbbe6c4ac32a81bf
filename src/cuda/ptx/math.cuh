// One instruction each, within 2 ulp. Subnormals count as zero.
#pragma once

namespace moesaic::ptx {

__device__ inline float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace moesaic::ptx

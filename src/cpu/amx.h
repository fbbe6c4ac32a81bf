// AMX's instructions, for eight tile registers of 16 rows by 16 words.
//
// GCC's intrinsics take a register's number only as a literal, and do not tell the compiler that they touch
// memory.
#pragma once

#include <cstdint>

namespace moesaic::cpu::amx {

constexpr int kRows = 16, kRowBytes = 64;

inline void configure() {
  struct alignas(64) Config {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {kRowBytes, kRowBytes, kRowBytes, kRowBytes,
                              kRowBytes, kRowBytes, kRowBytes, kRowBytes};
    uint8_t rows[16] = {kRows, kRows, kRows, kRows, kRows, kRows, kRows, kRows};
  };
  static constexpr Config kConfig;
  asm volatile("ldtilecfg %0" : : "m"(kConfig));
}

// Spares the kernel saving 8 KiB whenever it switches threads.
inline void release() { asm volatile("tilerelease"); }

template <int kTile>
void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
void load(const void* rows, int64_t stride = kRowBytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(rows), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
void store(void* rows) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(rows), "r"(int64_t{kRowBytes}), "i"(kTile)
               : "memory");
}

// sums[i][j] += the dot products of a[i][k] and b[k][j], which are pairs of BF16 numbers.
template <int kSums, int kA, int kB>
void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace moesaic::cpu::amx

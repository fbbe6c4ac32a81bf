// What the tcgen05 instructions make of their operands' bits. The emulated build runs on this, and host tests
// hold it to CuTe. It knows only the dense, K-major forms with M = 128, and refuses all else.
#pragma once

#include <cstdint>
#include <optional>

#include "format/block_scale.h"
#include "format/scalars.h"
#include "format/tcgen05.h"

namespace moesaic::tcgen05 {

// From the address that an instruction is given.
struct Cell {
  int lane, column;
  friend constexpr bool operator==(Cell, Cell) = default;
};

// How a load or a store deals cells to a warp's registers.
enum class Shape : uint8_t { k16x128b, k16x256b, k32x32b };

constexpr Cell cell_of(Shape shape, int thread, int reg) {
  const int g = thread / 4, t = thread % 4;
  switch (shape) {
    case Shape::k16x128b: return {g + reg % 2 * 8, t + reg / 2 * 4};
    case Shape::k16x256b: return {g + reg / 2 % 2 * 8, 2 * t + reg % 2 + reg / 4 * 8};
    case Shape::k32x32b: return {thread, reg};
  }
  __builtin_unreachable();
}

// One of the four copies of a row's or a token's word of scales.
constexpr Cell scales_cell(int row, int quarter) {
  return {quarter * kWarpLanes + row % kWarpLanes, row / kWarpLanes};
}

constexpr uint32_t field(uint64_t word, int first_bit, int num_bits) {
  return word >> first_bit & ((1U << num_bits) - 1);
}

// An operand in shared memory.
struct SharedRows {
  uint32_t start, octet_bytes, row_bytes;

  // The swizzle works on the bits of the address.
  [[nodiscard]] constexpr uint32_t address(int row, int byte) const {
    const uint32_t plain = start + row / 8 * octet_bytes + row % 8 * row_bytes + byte;
    return plain ^ (plain >> 7 & (row_bytes / 16 - 1)) << 4;
  }
};

constexpr std::optional<SharedRows> decode_rows(uint64_t descriptor) {
  constexpr uint64_t kFields = 0xE000'3FFF'3FFF'3FFF, kVersion = uint64_t{1} << 46;
  const uint32_t swizzle = field(descriptor, 61, 3);
  if ((descriptor & ~kFields) != kVersion || swizzle == 0 || swizzle % 2 != 0) return std::nullopt;
  const SharedRows rows{field(descriptor, 0, 14) * 16, field(descriptor, 32, 14) * 16, 256U >> swizzle / 2};
  // A pattern that starts elsewhere would need the base offset.
  if (rows.start % (8 * rows.row_bytes) + kStepBytes > rows.row_bytes) return std::nullopt;
  return rows;
}

struct Instruction {
  Kind kind;
  Element weights, tokens;
  int num_tokens;
  bool has_ue8m0_scales;
  int weight_scale_byte, token_scale_byte;

  [[nodiscard]] constexpr int element_bits() const {
    return kind == Kind::kF16 ? 16 : packs_fp4(kind) ? 4 : 8;
  }
  [[nodiscard]] constexpr int k() const { return 8 * kStepBytes / element_bits(); }

  // Element `idx` of a word. Beside FP8, an FP4 code takes a byte, of which it fills bits 5 to 2.
  [[nodiscard]] constexpr float value(Element element, uint32_t word, int idx) const {
    const uint32_t bits = field(word, idx * element_bits(), element_bits());
    switch (element) {
      case Element::kFp16: return fp16_value(bits);
      case Element::kBf16: return bf16_value(bits);
      case Element::kE4m3: return e4m3_value(bits);
      case Element::kE2m1: return e2m1_value(packs_fp4(kind) ? bits : bits >> 2);
    }
    __builtin_unreachable();
  }

  // Of number `k`. The top bit of a UE4M3 scale must be zero.
  [[nodiscard]] constexpr std::optional<float> scale(uint32_t word, int first_byte, int k) const {
    const uint32_t byte = field(word, 8 * (first_byte + k / (kind == Kind::kMxf4Nvf4 ? 16 : 32)), 8);
    if (has_ue8m0_scales) return ue8m0_value(byte);
    return byte < 0x80 ? std::optional(e4m3_value(byte)) : std::nullopt;
  }
};

constexpr std::optional<Element> decode_element(Kind kind, uint32_t code) {
  if (packs_fp4(kind)) return code == 1 ? std::optional(Element::kE2m1) : std::nullopt;
  if (code == 0) return kind == Kind::kF16 ? Element::kFp16 : Element::kE4m3;
  if (kind == Kind::kF16) return code == 1 ? std::optional(Element::kBf16) : std::nullopt;
  return code == 5 ? std::optional(Element::kE2m1) : std::nullopt;
}

constexpr std::optional<Instruction> decode_instruction(Kind kind, uint32_t descriptor) {
  const uint32_t known_bits = has_scales(kind) ? 0x7FFE'1FB0 : 0x1F7E'1FB0;
  const auto weights = decode_element(kind, field(descriptor, 7, 3)),
             tokens = decode_element(kind, field(descriptor, 10, 3));
  const int num_tokens = 8 * static_cast<int>(field(descriptor, 17, 6));
  if ((descriptor & ~known_bits) != 0 || !weights || !tokens || 16 * field(descriptor, 24, 5) != kLanes ||
      num_tokens == 0 || num_tokens > 256 || num_tokens % kTokenMultiple != 0)
    return std::nullopt;
  const Instruction decoded{.kind = kind,
                            .weights = *weights,
                            .tokens = *tokens,
                            .num_tokens = num_tokens,
                            .has_ue8m0_scales = field(descriptor, 23, 1) == 1,
                            .weight_scale_byte = static_cast<int>(field(descriptor, 29, 2)),
                            .token_scale_byte = static_cast<int>(field(descriptor, 4, 2))};
  const int num_scales = kind == Kind::kMxf4Nvf4 ? 4 : kind == Kind::kMxf4 ? 2 : 1;
  const bool is_valid = has_scales(kind)
                            ? decoded.weight_scale_byte % num_scales == 0 &&
                                  decoded.token_scale_byte % num_scales == 0 &&
                                  (decoded.has_ue8m0_scales || kind == Kind::kMxf4Nvf4)
                            : field(descriptor, 4, 2) == 1 && (kind != Kind::kF16 || *weights == *tokens);
  return is_valid ? std::optional(decoded) : std::nullopt;
}

}  // namespace moesaic::tcgen05

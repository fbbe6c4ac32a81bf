#include "api/packing.h"

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "api/worker.h"
#include "common/message.h"
#include "common/names.h"
#include "format/inspect.h"
#include "format/pack.h"

namespace moesaic {
namespace {

constexpr std::string_view kRepair = " Repair the checkpoint, or quantise finite weights again.";
constexpr std::string_view kNoRoom =
    ", but the matrix's largest scale leaves no room to decode it exactly: its scales span too much.";

// A projection that has passed its checks, and where its rows go.
struct Placement {
  const Projection& projection;
  const GemmWeights& owner;
  const GemmLayout& gemm;
  int first_packed_row;
  bool is_interleaved;
  std::vector<int> scale_offsets;  // For each expert.
};

class Checker {
 public:
  Checker(const Worker& worker, bool is_linear) : worker_(worker), is_linear_(is_linear) {}

  void check_weights(const Projection& projection) const {
    const MatrixStack& matrices = projection.matrices;
    if (is_integer(matrices.format)) return check_groups(projection);
    const auto weight = worker_.first(FindBadWeight{matrices}, matrices.shape);
    if (!weight) return;
    const std::string& name = projection.name;
    const bool is_nvfp4 = matrices.format == Format::kNvfp4;
    const float global_scale = worker_.value(matrices.global_scales, {weight->matrix, 0, 0});
    const float scale = worker_.value(matrices.scales, matrices.block_of(*weight));
    if (!is_global_scale(matrices.format, global_scale)) {
      refuse(name, is_nvfp4 ? " has global scale " : " has scale ", global_scale, for_expert(weight->matrix),
             ", but it must be finite", is_nvfp4 ? ", below 2^121" : "", " and not negative.", kRepair);
    }
    if (!is_scale(scale)) {
      refuse(name, matrices.format == Format::kFp8Channel ? " has scale " : " has block scale ", scale,
             at(matrices, *weight), ", but it must be finite and not negative.", kRepair);
    }
    const float element = matrices.has_fp4_codes() ? 0 : worker_.value(matrices.data, *weight);
    if (!is_finite(element)) {
      refuse(name, " holds ", element, at(matrices, *weight), ", but weights must be finite.", kRepair);
    }
    refuse(
        name, " has a weight beyond bfloat16's 3.39e+38", at(matrices, *weight), ", whose scale is ",
        is_nvfp4 ? message(scale, " under a global scale of ", global_scale) : message(scale * global_scale),
        ". Check that scales are those that multiply on decoding, not their reciprocals.");
  }

  void check_biases(const Projection& projection) const {
    if (!projection.biases.is_present()) return;
    const StackIndex shape{projection.matrices.shape.matrix, projection.matrices.shape.row, 1};
    const auto bias =
        worker_.first(FindBadValue{projection.biases, shape, /*must_be_positive=*/false}, shape);
    if (!bias) return;
    refuse(projection.name, " has bias ", worker_.value(projection.biases, *bias), at_row(*bias),
           ", but biases must be finite. Repair the checkpoint.");
  }

  void check_input_scales(std::string_view name, const StridedStack& scales, int64_t num_experts) const {
    if (!scales.is_present()) return;
    const StackIndex shape{num_experts, 1, 1};
    const auto scale = worker_.first(FindBadValue{scales, shape, /*must_be_positive=*/true}, shape);
    if (!scale) return;
    refuse(name, " is ", worker_.value(scales, *scale), for_expert(scale->matrix),
           ", but must be positive and finite. Calibrate again, or leave out input_format to run with 16-bit "
           "inputs.");
  }

  // The exponent to take out of each matrix's scales. It is zero unless they are integers', or MX and large.
  [[nodiscard]] std::vector<int> find_scale_offsets(const Projection& projection, Packing packing) const {
    const MatrixStack& matrices = projection.matrices;
    std::vector<int> offsets(matrices.shape.matrix);
    for (int64_t idx = 0; is_integer(matrices.format) && idx < matrices.shape.matrix; ++idx)
      offsets[idx] = static_cast<int>(-worker_.least(FindIntegerOffset{matrices.slice(idx, 1)}));
    if (!is_mx(matrices.format) || is_mxfp4_as_fp8(packing) ||
        worker_.least(FindMxOffset{matrices}) == kNotFound)
      return offsets;
    for (int64_t expert_idx = 0; expert_idx < matrices.shape.matrix; ++expert_idx) {
      const MatrixStack matrix = matrices.slice(expert_idx, 1);
      const int64_t found = worker_.least(FindMxOffset{matrix});
      if (found == kNotFound) continue;
      const int offset = offsets[expert_idx] = static_cast<int>(-found);
      if (const auto lost = worker_.first(FindLostWeight{matrix, offset}, matrix.shape)) {
        refuse(projection.name, " has a weight below 2^", offset - 126,
               at(matrices, {expert_idx, lost->row, lost->column}), kNoRoom, " Set such weights to zero.");
      }
      if (!is_block_scaled(packing)) continue;
      if (const auto lost =
              worker_.first(FindLostWeight{matrix, offset, /*has_unsigned_bytes=*/true}, matrix.shape)) {
        refuse(projection.name, " has a weight whose scale is below 2^", offset - 127,
               at(matrices, {expert_idx, lost->row, lost->column}), kNoRoom,
               " Set such weights to zero, or leave out input_format to run with 16-bit inputs.");
      }
    }
    return offsets;
  }

 private:
  void check_groups(const Projection& projection) const {
    const MatrixStack& matrices = projection.matrices;
    const auto group = worker_.first(FindBadGroup{matrices}, matrices.num_blocks());
    if (!group) return;
    const std::string place = message(at_row(*group), ", group ", group->column);
    if (const float scale = worker_.value(matrices.scales, *group); !is_integer_scale(scale)) {
      refuse(projection.name, " has scale ", scale, place,
             ", but it must be finite and of a size below 2^100.", kRepair);
    }
    refuse(projection.name, " has zero point ", int{worker_.byte(matrices.zeros, *group)}, place,
           ", but those of int4 are from 0 to 15. Give one unsigned zero point to a byte.");
  }

  [[nodiscard]] std::string for_expert(int64_t expert_idx) const {
    return is_linear_ ? "" : message(" for expert ", expert_idx);
  }
  [[nodiscard]] std::string at_row(StackIndex place) const {
    return message(" at ", is_linear_ ? "" : message("expert ", place.matrix, ", "), "row ", place.row);
  }
  [[nodiscard]] std::string at(const MatrixStack& matrices, StackIndex weight) const {
    if (matrices.block.log2_columns == ScaleBlock::kWhole) {
      return message(at_row(weight), ", column ", weight.column);
    }
    return message(at_row(weight), ", block ", matrices.block_of(weight).column, " (column ", weight.column,
                   ")");
  }

  const Worker& worker_;
  bool is_linear_;
};

// An atom has one scale for its even rows and one for its odd rows.
void check_fp8_blocks(const Projection& projection, int first_strip_row) {
  const MatrixStack& matrices = projection.matrices;
  if (matrices.format != Format::kFp8Block) return;
  if (matrices.block.rows() == 1 && matrices.shape.row > 1) {
    refuse(projection.name, " has a scale for every 1 x 128, as tokens do, but weights need one for every ",
           "128 x 128. Quantise them without block=(1, 128).");
  }
  if (first_strip_row % kStripRows != 0) {
    refuse(projection.name, " starts at row ", first_strip_row,
           ", but an fp8_block part must start at a multiple of ", kStripRows,
           ". Put the part with the odd size last, or give it a layer of its own.");
  }
}

void check_group_size(const Projection& projection, Packing packing) {
  const int64_t group = projection.matrices.block.columns();
  if (const int least = traits_of(packing).least_group; group < least) {
    refuse(projection.name, " has groups of ", group, ", but the layer was built for groups of ", least,
           " or more. Build another layer.");
  }
}

std::vector<Placement> check_and_place(const LayerWeights& weights, const ExpertLayout& layout,
                                       const Worker& worker) {
  const Checker checker(worker, layout.is_linear());
  std::vector<Placement> placements;
  const auto place = [&](const GemmWeights& owner, const GemmLayout& gemm, bool is_interleaved,
                         std::string_view input_scales_name) {
    checker.check_input_scales(input_scales_name, owner.input_scales, layout.num_experts);
    int first_row = 0;
    for (const Projection& projection : owner.projections) {
      check_fp8_blocks(projection, is_interleaved ? 0 : first_row);
      check_group_size(projection, layout.atom.packing);
      checker.check_weights(projection);
      checker.check_biases(projection);
      placements.push_back({projection, owner, gemm, first_row, is_interleaved,
                            checker.find_scale_offsets(projection, layout.atom.packing)});
      first_row += is_interleaved ? 1 : static_cast<int>(projection.matrices.shape.row);
    }
  };
  place(weights.fc1, layout.fc1, layout.kind == LayerKind::kGatedExperts,
        layout.is_linear() ? "input_scale" : "input_scales[0]");
  place(weights.fc2, layout.fc2, /*is_interleaved=*/false, "input_scales[1]");
  return placements;
}

// Neighbours with the same offset are packed together. But for integers, that is nearly always all.
void write(const Placement& placement, const ExpertLayout& layout, std::byte* packed, const Worker& worker) {
  const std::vector<int>& offsets = placement.scale_offsets;
  const int row_step = placement.is_interleaved ? 1 : 2;
  for (auto begin = offsets.begin(); begin != offsets.end();) {
    const auto end = std::find_if(begin, offsets.end(), [&](int offset) { return offset != *begin; });
    const StackIndex first{begin - offsets.begin(), 0, 0};
    for (int first_row = 0; first_row < row_step; ++first_row) {
      worker.run(PackRows{.matrices = placement.projection.matrices.slice(first.matrix, end - begin),
                          .biases = placement.projection.biases.from(first),
                          .input_scales = placement.owner.input_scales.from(first),
                          .scale_offset = *begin,
                          .first_row = first_row,
                          .row_step = row_step,
                          .first_packed_row = placement.first_packed_row + first_row,
                          .layout = layout,
                          .gemm = placement.gemm,
                          .packed = packed + first.matrix * layout.expert_bytes});
    }
    begin = end;
  }
}

}  // namespace

void pack_layer(const LayerWeights& weights, const ExpertLayout& layout, std::byte* packed, Device device,
                Stream stream) {
  const Worker worker(device, stream);
  const std::vector<Placement> placements = check_and_place(weights, layout, worker);
  worker.clear(packed, layout.num_experts * layout.expert_bytes);
  for (const Placement& placement : placements) write(placement, layout, packed, worker);
  worker.run(FinishRows{layout, layout.fc1, packed});
  if (!layout.is_linear()) worker.run(FinishRows{layout, layout.fc2, packed});
  worker.wait();
}

}  // namespace moesaic

#include "api/cut_expert.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "common/integers.h"
#include "common/limits.h"
#include "plan/task.h"

namespace moesaic {
namespace {

// The channels that each part takes. Cuts lie between FC2's atoms, and so between blocks of scales.
int part_channels(const ExpertLayout& whole, int intermediate) {
  return whole.intermediate <= intermediate ? whole.intermediate : intermediate / whole.atom.k * whole.atom.k;
}

struct GemmPart {
  const GemmLayout &whole, &cut;
  Span strips, atoms;  // Of the whole.
  bool has_biases;
};

void copy_part(const AtomShape& atom, const GemmPart& part, const std::byte* from, std::byte* to) {
  const auto& [whole, cut, strips, atoms, has_biases] = part;
  const int strip_runs = atom.is_row_major ? kStripRows : 1;
  const int64_t run_bytes = atom.bytes / strip_runs;
  for (int64_t run = 0; run < int64_t{strips.count} * strip_runs; ++run) {
    const int64_t first_atom = (int64_t{strips.first} * strip_runs + run) * whole.num_atoms + atoms.first;
    std::memcpy(to + cut.atoms_offset + run * cut.num_atoms * run_bytes,
                from + whole.atoms_offset + first_atom * run_bytes, atoms.count * run_bytes);
  }
  for (int idx = 0; atom.has_scales_apart && idx < atoms.count; ++idx) {
    std::memcpy(to + cut.atom_scale_offset(0, idx),
                from + whole.atom_scale_offset(strips.first, atoms.first + idx),
                strips.count * sizeof(AtomScales));
  }
  const auto copy_column = [&](int64_t GemmLayout::* offset) {
    constexpr size_t kStripBytes = kStripRows * sizeof(float);
    if (part.whole.*offset != 0)
      std::memcpy(to + part.cut.*offset, from + part.whole.*offset + part.strips.first * kStripBytes,
                  part.strips.count * kStripBytes);
  };
  copy_column(&GemmLayout::row_scales_offset);
  if (has_biases) copy_column(&GemmLayout::biases_offset);
}

}  // namespace

int count_cuts(const LayerSpec& whole, int intermediate) {
  constexpr int64_t kCheapBytes = 4'000'000;  // They take less time than a further launch.
  const ExpertLayout& layout = whole.layout;
  const int channels = part_channels(layout, intermediate);
  if (channels == 0) return 0;
  const int count = ceil_div(layout.intermediate, channels);
  const int64_t padding_bytes =
      layout.expert_bytes * (int64_t{count} * intermediate - layout.intermediate) / layout.intermediate;
  const bool cuts_a_scale = count > 1 && whole.input_format == InputFormat::kFp8Channel;
  return count >= kMaxTopK || cuts_a_scale || padding_bytes > std::max(kCheapBytes, layout.expert_bytes / 2)
             ? 0
             : count;
}

void cut_expert(const ExpertLayout& whole, const std::byte* from, const ExpertLayout& cut, std::byte* to) {
  const int channels = part_channels(whole, cut.intermediate),
            channel_rows = whole.fc1.num_rows / whole.intermediate;
  std::memset(to, 0, cut.num_experts * cut.expert_bytes);
  for (int idx = 0; idx < cut.num_experts; ++idx, to += cut.expert_bytes) {
    const int first = idx * channels, count = std::min(channels, whole.intermediate - first);
    const Span strips{first * channel_rows / kStripRows, ceil_div(count * channel_rows, kStripRows)};
    const Span atoms{first / whole.atom.k, ceil_div(count, whole.atom.k)};
    std::memcpy(to, from, kHeaderBytes);
    copy_part(whole.atom, {whole.fc1, cut.fc1, strips, {0, whole.fc1.num_atoms}, true}, from, to);
    copy_part(whole.atom, {whole.fc2, cut.fc2, {0, whole.fc2.num_strips}, atoms, idx == 0}, from, to);
  }
}

}  // namespace moesaic

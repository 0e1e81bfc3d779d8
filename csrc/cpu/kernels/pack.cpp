#include "cpu/kernels/pack.h"

#include <cmath>

namespace rg::RG_ISA {
namespace {

// With a norm under 2^15.5 no dot product overflows int32, and with entries under 2^14 neither
// does Winograd's sum of two overflow int16.
constexpr float kMaxNorm = 46000;
constexpr float kMaxEntry = 16383;
// Far below anything that counts in an iterate, and high enough that no scale overflows.
constexpr float kSmallestPeak = 1e-15f;
// Adding this leaves a float's nearest integer in its low bits.
constexpr float kRounder = 0x1.8p23f;

// The peak and the sum of squares of kLanes lines, one in each lane.
struct Extent {
  Floats peaks[2] = {}, energies[2] = {};  // two of each, to halve the dependency chain

  RG_INLINE void add(int parity, Floats x) {
    peaks[parity] = larger(peaks[parity], absolute(x));
    energies[parity] += x * x;
  }
};

// Copies a block so that each line runs down a lane.
template <bool Transpose>
RG_INLINE void gather_block(const float* from, int64_t stride, Floats* to, Extent& extent) {
  Floats block[kLanes];
  RG_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(from + i * stride);
  if (Transpose) transpose(block);
  RG_UNROLL for (int i = 0; i < kLanes; ++i) extent.add(i % 2, to[i] = block[i]);
}

void pack_panel(View<float> source, Lines lines, int64_t line, int64_t first, int64_t depth,
                Panel panel) {
  Floats entries[kMaxDepth];
  Extent extent;
  const int64_t last = first + depth;
  const int64_t rows_end = lines == Lines::kRows ? last : lines == Lines::kColumns ? 0 : line;
  int64_t k = first;
  for (; k < std::min(rows_end, last); k += kLanes) {
    gather_block<true>(source.at(line, k), source.stride, entries + (k - first), extent);
  }
  for (; k < last; k += kLanes) {
    gather_block<false>(source.at(k, line), source.stride, entries + (k - first), extent);
  }

  const Floats energy = extent.energies[0] + extent.energies[1];
  const Floats peak = larger(larger(extent.peaks[0], extent.peaks[1]), broadcast(kSmallestPeak));
  Floats norm;
  for (int lane = 0; lane < kLanes; ++lane) norm[lane] = std::sqrt(energy[lane]);
  // The peak lands on an integer, so that a constant line or a line of signs is exact.
  const Floats top = kMaxNorm * peak / larger(norm, peak * (kMaxNorm / kMaxEntry));
  const Floats scale = ((top + kRounder) - kRounder) / peak;
  store(panel.unit, 1 / scale + energy * 0);  // a NaN must survive the integers

  const int64_t pairs = ceil_div(depth, 2);
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const Words even = Words(entries[2 * pair] * scale + kRounder);
    const Words odd = Words(entries[2 * pair + 1] * scale + kRounder);
    store(panel.pairs + pair * kLanes, (even & 0xffffu) | odd << 16);
  }
  Words bias{};
  if (uses_winograd()) {
    for (const uint32_t* at = panel.pairs; at + 3 * kLanes <= panel.pairs + pairs * kLanes;
         at += 3 * kLanes) {
      Words product{};
      add_pair_products(product, load(at), load(at + kLanes));
      bias += product;
    }
  }
  store(panel.bias, bias);
}

}  // namespace

void pack(Team& team, View<float> source, Lines lines, const Packed& packed) {
  const int64_t panels = packed.panels(), step = packed.chunk_depth(), words = packed.panel_words();
  // Neighbouring columns share cache lines and pages, so a task takes several panels.
  const int64_t group = std::max<int64_t>(32 / kLanes, kSweepTask / (kLanes * step));
  const int64_t groups = ceil_div(panels, group);
  team.parallel_for(packed.chunks() * groups, [&](int64_t task) {
    const int64_t chunk = task / groups, first = task % groups * group;
    const int64_t depth = packed.depth_of(chunk);
    uint32_t* start = packed.chunk_start(chunk);
    for (int64_t panel = first; panel < std::min(panels, first + group); ++panel) {
      pack_panel(source, lines, panel * kLanes, chunk * step, depth,
                 panel_at(start + panel * words));
    }
  });
}

}  // namespace rg::RG_ISA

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
// Adding this leaves a float's integer part in its low bits, above kFractionBits more.
constexpr int kFractionBits = 6;
constexpr float kFixedPoint = 0x1.8p23f / (1 << kFractionBits);

// Entries are rounded down after a fraction is added that varies along the line. Rounded to
// nearest, equal entries would all err one way, and the error of a matrix with few distinct values
// would grow with its size. Each lane has every fraction once, in an order of its own.
struct Dither {
  static constexpr int kPeriod = 1 << kFractionBits;
  alignas(64) float addends[kPeriod][kLanes] = {};

  constexpr Dither() {
    for (int k = 0; k < kPeriod; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int fraction = (k * (2 * lane + 11) + 37 * lane) % kPeriod;
        addends[k][lane] = kFixedPoint + float(fraction) / kPeriod;
      }
    }
  }
};
constexpr Dither kDither;

// The peak and the sum of squares of kLanes lines, one in each lane.
struct Extent {
  static constexpr int kChains = kLanes / 4;  // side by side, to hide the latency of each
  Floats peaks[kChains] = {}, energies[kChains] = {};

  RG_INLINE void add(int entry, Floats x) {
    peaks[entry % kChains] = larger_magnitude(peaks[entry % kChains], x);
    energies[entry % kChains] += x * x;
  }
};

// Copies a block so that each line runs down a lane.
template <bool Transpose>
RG_INLINE void gather_block(const float* from, int64_t stride, Floats* to, Extent& extent) {
  Floats block[kLanes];
  RG_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(next_row(from, stride));
  if (Transpose) transpose(block);
  RG_UNROLL for (int i = 0; i < kLanes; ++i) extent.add(i, to[i] = block[i]);
}

void pack_panel(Blocks source, Lines lines, int64_t line, int64_t first, int64_t depth,
                Panel panel) {
  Floats entries[kMaxDepth];
  Extent extent;
  const int64_t last = first + depth;
  const int64_t rows_end = source.symmetric ? line : lines == Lines::kRows ? last : 0;
  int64_t k = first;
  for (; k < std::min(rows_end, last); k += kLanes) {
    gather_block<true>(source.at(line, k), source.stride, entries + (k - first), extent);
  }
  for (; k < last; k += kLanes) {
    gather_block<false>(source.at(k, line), source.stride, entries + (k - first), extent);
  }

  Floats energy{}, peak = broadcast(kSmallestPeak);
  RG_UNROLL for (int chain = 0; chain < Extent::kChains; ++chain) {
    energy += extent.energies[chain];
    peak = larger(peak, extent.peaks[chain]);
  }
  Floats norm;
  for (int lane = 0; lane < kLanes; ++lane) norm[lane] = std::sqrt(energy[lane]);
  // The peak lands on an integer, so that a constant line or a line of signs is exact.
  const Floats top = kMaxNorm * peak / larger(norm, peak * (kMaxNorm / kMaxEntry));
  const Floats steps = (top + 0x1.8p23f) - 0x1.8p23f, scale = steps * (1 / peak);
  store(panel.unit, peak / steps + energy * 0);  // a NaN must survive the integers

  const uint64_t phase = 7 * (line + first) / kLanes;
  const auto round_pair = [&](uint64_t pair) RG_LAMBDA {
    // The phase slips in each period and each panel, so that repeated entries do not share it.
    const auto* dither = kDither.addends + 2 * (pair + (pair >> 5) + phase) % Dither::kPeriod;
    const Words both =
        join_shorts<kFractionBits>(Words(entries[2 * pair] * scale + load(dither[0])),
                                   Words(entries[2 * pair + 1] * scale + load(dither[1])));
    store(panel.pairs + pair * kLanes, both);
    return both;
  };
  const int64_t pairs = ceil_div(depth, 2);
  int64_t pair = 0;
  Words bias{};
  for (const bool winograd = uses_winograd(); winograd && pair + 3 <= pairs; pair += 3) {
    add_pair_products(bias, round_pair(pair), round_pair(pair + 1));
    round_pair(pair + 2);
  }
  for (; pair < pairs; ++pair) round_pair(pair);
  store(panel.bias, bias);
}

}  // namespace

double Packed::coarseness() const {
  Wide<float> units;
  for (int64_t panel = 0; panel < chunks() * panels(); ++panel) {
    units.add_squares(load(panel_at(memory + panel * panel_words()).unit));
  }
  return kMaxNorm * std::sqrt(units.total());
}

void pack(Team& team, Blocks source, Lines lines, const Packed& packed) {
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

#include "cpu/polar/pack.h"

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
  alignas(64) float addends[kPeriod + kLanes][kLanes] = {};

  constexpr Dither() {
    for (int k = 0; k < kPeriod + kLanes; ++k) {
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

// Calls visit(k, block) for kLanes lines, with entries k to k + kLanes of each down its lane.
template <class Visit>
RG_INLINE void for_each_block(Blocks source, Along lines, int64_t line, int64_t first, int64_t last,
                              const Visit& visit) {
  const auto read = [&](const float* from, Floats(&block)[kLanes]) RG_LAMBDA {
    RG_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(next_row(from, source.stride));
  };
  const int64_t rows_end = source.symmetric ? line : lines == Along::kRows ? last : 0;
  int64_t k = first;
  for (Floats block[kLanes]; k < std::min(rows_end, last); k += kLanes) {
    read(source.at(line, k), block);
    transpose(block);
    visit(k - first, block);
  }
  for (Floats block[kLanes]; k < last; k += kLanes) {
    read(source.at(k, line), block);
    visit(k - first, block);
  }
}

void pack_panel(Blocks source, Along lines, int64_t line, int64_t first, int64_t depth,
                Panel panel) {
  Extent extent;
  for_each_block(source, lines, line, first, first + depth, [&](int64_t, Floats* block) RG_LAMBDA {
    RG_UNROLL for (int i = 0; i < kLanes; ++i) extent.add(i, block[i]);
  });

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

  for_each_block(
      source, lines, line, first, first + depth, [&](uint64_t k, Floats* block) RG_LAMBDA {
        // The phase slips in each period and each panel, so that repeated entries do not share it.
        const auto* dither =
            kDither.addends + (k + 5 * (k / Dither::kPeriod) + 7 * line / kLanes) % Dither::kPeriod;
        RG_UNROLL for (int i = 0; i < kLanes; i += 2) {
          const Words even = Words(block[i] * scale + load(dither[i]));
          const Words odd = Words(block[i + 1] * scale + load(dither[i + 1]));
          store(panel.pairs + k * (kLanes / 2) + i * (kLanes / 2),
                join_shorts<kFractionBits>(even, odd));
        }
      });

  if (!uses_winograd()) return;
  Words bias{};
  for (int64_t pair = 0; pair + 3 <= ceil_div(depth, 2); pair += 3) {
    Words term{};
    add_pair_products(term, load(panel.pairs + pair * kLanes),
                      load(panel.pairs + (pair + 1) * kLanes));
    bias += term;
  }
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

void pack(Team& team, Blocks source, Along lines, const Packed& packed) {
  const int64_t panels = packed.panels(), step = packed.chunk_depth(), words = packed.panel_words();
  // Columns that share a cache line go in one task.
  const int64_t group = std::max<int64_t>(16 / kLanes, kSweepTask / (kLanes * step));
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

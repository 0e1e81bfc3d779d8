#include "cpu/polar/pack.h"

#include <cmath>

namespace rg::RG_ISA {
namespace {

// With a norm under 2^15.5 no dot product overflows int32, and with entries under 2^14 neither
// does Winograd's sum of two overflow int16.
constexpr float kMaxNorm = 46000;
constexpr float kMaxEntry = 16380;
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
  alignas(64) float addends[kPeriod + kSpan][kLanes] = {};

  constexpr Dither() {
    for (int k = 0; k < kPeriod + kSpan; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const int fraction = (k * (2 * lane + 11) + 37 * lane) % kPeriod;
        addends[k][lane] = kFixedPoint + float(fraction) / kPeriod;
      }
    }
  }
};
constexpr Dither kDither;

// One chunk of kLanes lines. Its blocks up to `turn` hold the lines as rows, and the rest as
// columns.
template <bool Symmetric>
struct Strip {
  Blocks source;
  int64_t line, first, turn, last;

  RG_INLINE const float* block(int64_t k) const {
    return k < turn ? source.at(line, k) : source.at(k, line);
  }
  // Row i of a block, whose rows are read in turn.
  RG_INLINE Floats read(const float*& block, int i) const {
    return load(Symmetric ? block + i * kLanes : next_row(block, source.stride));
  }
};

// Writes each line's unit.
template <bool Symmetric>
RG_INLINE void measure(const Strip<Symmetric> strip, Panel panel) {
  Floats parts[kLanes] = {};  // of each line's sum of squares
  const auto add = [&](const float* from) RG_LAMBDA {
    RG_UNROLL for (int i = 0; i < kLanes; ++i) {
      const Floats entries = strip.read(from, i);
      parts[i] += entries * entries;
    }
  };
  int64_t k = strip.first;
  for (; k < strip.turn; k += kLanes) add(strip.source.at(strip.line, k));
  if (k > strip.first) transpose(parts);
  for (; k < strip.last; k += kLanes) add(strip.source.at(k, strip.line));

  // No entry exceeds the root of its part, and that bound is about as tight as the norm's.
  Floats peaks[kLanes];
  RG_UNROLL for (int i = 0; i < kLanes; ++i) peaks[i] = parts[i];
  RG_UNROLL for (int i = kLanes - 1; i > 0; --i) {
    parts[i & (i - 1)] += parts[i];
    peaks[i & (i - 1)] = larger(peaks[i & (i - 1)], peaks[i]);
  }
  const Floats energy = parts[0], peak = larger(peaks[0], broadcast(kSmallestPeak * kSmallestPeak));
  const Floats bound = larger(energy, peak * (kMaxNorm * kMaxNorm / (kMaxEntry * kMaxEntry)));
  // A NaN must survive the integers.
  store(panel.unit, square_root(bound) * (1 / kMaxNorm) + energy * 0);
}

RG_INLINE Words rounded_pair(Floats x, Floats y, Floats scale, const float* x_dither,
                             const float* y_dither) {
  return join_shorts<kFractionBits>(Words(x * scale + load(x_dither)),
                                    Words(y * scale + load(y_dither)));
}

RG_INLINE void add_bias(Panel panel, int64_t pairs) {
  Words bias{};
  for (const uint32_t* at = panel.pairs; pairs >= 3; pairs -= 3, at += 3 * kLanes) {
    Words term{};
    add_pair_products(term, load(at), load(at + kLanes));
    bias += term;
  }
  store(panel.bias, bias);
}

template <bool Symmetric>
RG_INLINE void round_strip(const Strip<Symmetric> strip, Panel panel) {
  const Floats scale = 1 / load(panel.unit);
  alignas(64) float scales[kLanes];
  store(scales, scale);
  asm("" : "+m"(scales));  // broadcast from memory, which needs no vector pipe
  // The phase slips in each period and each panel, so that repeated entries do not share it.
  const auto dither_at = [&](uint64_t k) RG_LAMBDA {
    const uint64_t phase = k + 5 * (k / Dither::kPeriod) + 7 * uint64_t(strip.line) / kLanes;
    return kDither.addends + phase % Dither::kPeriod;
  };

  uint32_t* to = panel.pairs;
  int64_t k = strip.first;
  for (; k + kLanes < strip.last; k += kSpan, to += kLanes * kLanes) {
    const float *x = strip.block(k), *y = strip.block(k + kLanes);
    const auto* dither = dither_at(k);
    const auto pair = [&](int i, Floats scale) RG_LAMBDA {
      return rounded_pair(strip.read(x, i), strip.read(y, i), scale, dither[i], dither[i + kLanes]);
    };
    if (k < strip.turn) {
      Floats pairs[kLanes];
      RG_UNROLL for (int i = 0; i < kLanes; ++i) pairs[i] = Floats(pair(i, broadcast(scales[i])));
      transpose(pairs);
      RG_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kLanes, Words(pairs[i]));
    } else {
      RG_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * kLanes, pair(i, scale));
    }
  }
  if (k < strip.last) {
    Floats block[kLanes];
    const float* from = strip.block(k);
    RG_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = strip.read(from, i);
    if (k < strip.turn) transpose(block);
    const auto* dither = dither_at(k);
    RG_UNROLL for (int i = 0; i < kLanes; i += 2) {
      store(to + i / 2 * kLanes,
            rounded_pair(block[i], block[i + 1], scale, dither[i], dither[i + 1]));
    }
  }
  if (uses_winograd()) add_bias(panel, pairs_in(strip.last - strip.first));
}

// Each panel is measured one ahead of its rounding, which would otherwise wait for the square root.
template <bool Symmetric>
void pack_panels(Blocks source, Along lines, const Packed& packed, int64_t chunk, int64_t first,
                 int64_t last) {
  const int64_t begin = chunk * packed.chunk_depth(), end = begin + packed.depth_of(chunk);
  const int64_t words = packed.panel_words();
  uint32_t* const start = packed.chunk_start(chunk);
  source.symmetric = Symmetric;
  const auto strip = [&](int64_t panel) RG_LAMBDA {
    // A block on the diagonal reads the same both ways, so a span need never turn halfway.
    const int64_t line = panel * kLanes;
    const int64_t turn = Symmetric ? round_up(line, kSpan) : lines == Along::kRows ? end : 0;
    return Strip<Symmetric>{source, line, begin, std::min(turn, end), end};
  };
  for (int64_t panel = first; panel <= last; ++panel) {
    if (panel < last) measure(strip(panel), panel_at(start + panel * words));
    if (panel > first) round_strip(strip(panel - 1), panel_at(start + (panel - 1) * words));
  }
}

}  // namespace

void pack(Team& team, Blocks source, Along lines, const Packed& packed) {
  const int64_t panels = packed.panels();
  // Columns that share a cache line go in one task.
  const int64_t group =
      std::max<int64_t>(16 / kLanes, kSweepTask / (kLanes * packed.chunk_depth()));
  const int64_t groups = ceil_div(panels, group);
  const auto pack_some = source.symmetric ? pack_panels<true> : pack_panels<false>;
  team.parallel_for(packed.chunks() * groups, [&](int64_t task) {
    const int64_t first = task % groups * group;
    pack_some(source, lines, packed, task / groups, first, std::min(panels, first + group));
  });
}

}  // namespace rg::RG_ISA

#include "cpu/polar/product.h"

namespace rg::RG_ISA {
namespace {

// A task's left lines stay in L2 while the tasks beside it go by.
constexpr int64_t kMaxTaskRows = 256;
constexpr int64_t kTaskCols = 32;
constexpr int64_t kTasksPerThread = 3;
// The matrices of a shallower product are in L2 already.
constexpr int64_t kPrefetchDepth = 200;

// A register tile fills half of the registers. It is two vectors wide; or at an edge or on the
// diagonal one, where it takes two rows at a time, against its even and its odd columns.
template <int Width>
struct Tile {
  static constexpr int kRows = Width == 1 ? kLanes : kLanes == 16 ? 8 : 4;
  static constexpr int kSums = kRows * Width / 2;

  Words sums[kSums][2];
  const uint32_t *left, *right;
  int64_t right_words;

  RG_INLINE Words row(int pair, int i) const {
    const uint32_t* words = left + pair * kLanes;
    if (Width == 2) return broadcast(words[i]);
    return Words(broadcast(load_bytes<uint64_t>(words + 2 * i)));
  }
  RG_INLINE Words column(int pair, int j) const {
    const uint32_t* words = right + pair * kLanes;
    if (Width == 2) return load(words + j * right_words);
    return j == 0 ? load_doubled<0>(words) : load_doubled<1>(words);
  }
  RG_INLINE void advance(int pairs) { left += pairs * kLanes, right += pairs * kLanes; }

  // A panel's biases lie just before its pairs.
  template <bool Winograd>
  RG_INLINE void start() {
    RG_UNROLL for (int i = 0; i < 2 * kSums; ++i) {
      sums[i / 2][i % 2] = Winograd ? -column(-1, i % 2) - row(-1, i / 2) : Words{};
    }
  }

  RG_INLINE void add_one_pair() {
    const Words b[] = {column(0, 0), column(0, 1)};
    RG_UNROLL for (int i = 0; i < kSums; ++i) {
      const Words a = row(0, i);
      RG_UNROLL for (int j = 0; j < 2; ++j) add_pair_products(sums[i][j], a, b[j]);
    }
    advance(1);
  }

  // (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1, and the last two are the panels' biases.
  // Two pairs in that form, interleaved with a plain one, keep all four pipes full.
  RG_INLINE void add_three_pairs() {
    Words b[3][2];
    RG_UNROLL for (int i = 0; i < 6; ++i) b[i / 2][i % 2] = column(i / 2, i % 2);
    RG_UNROLL for (int i = 0; i < kSums; ++i) {
      const int other = (i + kSums / 2) % kSums;  // whose last sum has long been ready
      const Words a0 = row(0, i), a1 = row(1, i), a2 = row(2, other);
      RG_UNROLL for (int j = 0; j < 2; ++j) {
        add_pair_products(sums[i][j], add_pairs(a0, b[1][j]), add_pairs(a1, b[0][j]));
        add_pair_products(sums[other][j], a2, b[2][j]);
      }
      asm volatile("");  // keeps that order
    }
    advance(3);
  }

  // Vector j of row i.
  RG_INLINE Floats result(int i, int j) const {
    const auto floats = [&](int i, int j)
                            RG_LAMBDA { return __builtin_convertvector(Ints(sums[i][j]), Floats); };
    if (Width == 2) return floats(i, j);
    const Floats even = floats(i / 2, 0), odd = floats(i / 2, 1);
    return i % 2 ? join_halves<1, 1>(even, odd, kEachLane)
                 : join_halves<1, 0>(even, odd, kEachLane);
  }
};

// Calls visit(i, j, offset) for each vector of a tile, in any matrix that is laid out as `out`.
template <int Width, class Visit>
RG_INLINE void for_each_vector_of(const Blocks& out, int64_t row, int64_t col, const Visit& visit) {
  int64_t corner = out.offset(row, col);
  const int64_t across = out.offset(row, col + kLanes) - corner, stride = out.stride;
  RG_UNROLL for (int i = 0; i < Tile<Width>::kRows; ++i) {
    RG_UNROLL for (int j = 0; j < Width; ++j) visit(i, j, corner + j * across);
    corner += stride;
    asm("" : "+r"(corner));  // or every row's offset is worked out beforehand, and spills
  }
}

template <int Width>
using Values = Floats[Tile<Width>::kRows][Width];

// Adds the addends to a tile, and stores it. All of a vector's are read before it is written.
template <int Width, bool ByRow, bool ByColumn, int Plain, bool Twin = false>
RG_INLINE void finish(const Values<Width>& values, const Product& shared, int64_t row,
                      int64_t col) {
  const Product product = shared;  // in registers, where no store can alias it
  Floats of_column[Width];
  RG_UNROLL for (int j = 0; j < Width * ByColumn; ++j) {
    of_column[j] = product.by_column.weight +
                   product.alpha * load(product.by_column.factors + col + j * kLanes);
  }
  Floats of_row{};
  for_each_vector_of<Width>(product.out, row, col, [&](int i, int j, int64_t at) RG_LAMBDA {
    Floats value = values[i][j], change{};
    const auto add = [&](const Addend& addend, auto weight) RG_LAMBDA {
      const Floats entries = load(addend.entries + at);
      value += weight * entries;
      if (Twin) change += addend.twin_change * entries;
    };
    if (ByRow && j == 0) {
      of_row = product.by_row.weight + product.alpha * broadcast(product.by_row.factors[row + i]);
    }
    if (ByRow) add(product.by_row, of_row);
    if (ByColumn) add(product.by_column, of_column[j]);
    RG_UNROLL for (int k = 0; k < Plain; ++k) add(product.plain[k], product.plain[k].weight);
    store(product.out.data + at, value);
    if (Twin) store(product.twin + at, value + change);
  });
}

template <int Width>
RG_INLINE void finish(const Values<Width>& values, const Product& p, int64_t row, int64_t col) {
  const bool by_row = p.by_row.entries, by_column = p.by_column.entries, plain = p.plain[0].entries;
  if (p.twin) return finish<Width, true, true, 2, true>(values, p, row, col);
  if (by_row && by_column && plain) return finish<Width, true, true, 1>(values, p, row, col);
  if (by_row && by_column) return finish<Width, true, true, 0>(values, p, row, col);
  if (by_row) return finish<Width, true, false, 0>(values, p, row, col);
  if (by_column) return finish<Width, false, true, 0>(values, p, row, col);
  if (plain) return finish<Width, false, false, 1>(values, p, row, col);
  finish<Width, false, false, 0>(values, p, row, col);
}

// The hardware would not fetch the epilogue's lines in time.
template <int Width>
RG_INLINE void prefetch_tile(const Product& p, int64_t row, int64_t col) {
  const float* matrices[] = {p.out.data, p.by_row.entries, p.by_column.entries, p.plain[0].entries,
                             p.plain[1].entries};
  _Pragma("GCC unroll 1") for (int k = 0; k < 5; ++k) {
    const float* matrix = matrices[k];
    if (!matrix || (k && (matrix == matrices[0] || matrix == matrices[k - 1]))) continue;
    for_each_vector_of<Width>(p.out, row, col, [&](int, int, int64_t at) RG_LAMBDA {
      __builtin_prefetch(matrix + at, 0, 2);
    });
  }
}

// One chunk of a product, flattened for the inner loops.
struct Pass {
  const Product& product;
  int64_t pairs;
  uint32_t *left, *right;
  int64_t left_words, right_words;
  bool is_first, is_last;
};

// `partial` carries the tile's sums from chunk to chunk.
template <int Width, bool Winograd>
__attribute__((noinline)) void multiply_tile(const Pass& pass, int64_t row, int64_t col,
                                             float* partial) {
  const int64_t lane = uint64_t(row) % kLanes, right_words = pass.right_words;
  const Panel rows = panel_at(pass.left + uint64_t(row) / kLanes * pass.left_words);
  const Panel cols = panel_at(pass.right + uint64_t(col) / kLanes * right_words);
  if (pass.is_last && pass.product.left.depth >= kPrefetchDepth)
    prefetch_tile<Width>(pass.product, row, col);

  Tile<Width> tile;
  tile.left = rows.pairs + lane, tile.right = cols.pairs, tile.right_words = right_words;
  tile.template start<Winograd>();
  int64_t pairs = pass.pairs;
  for (; Winograd && pairs >= 3; pairs -= 3) tile.add_three_pairs();
  for (; pairs > 0; --pairs) tile.add_one_pair();

  Values<Width> values;
  const auto for_each_value = [&](const auto& visit) RG_LAMBDA {
    RG_UNROLL for (int i = 0; i < tile.kRows * Width; ++i) visit(values[i / Width][i % Width], i);
  };
  Floats units[Width];
  RG_UNROLL for (int j = 0; j < Width; ++j) units[j] =
      pass.product.alpha * load(cols.unit + j * right_words);
  for_each_value([&](Floats& value, int i) RG_LAMBDA {
    value = tile.result(i / Width, i % Width) * units[i % Width] * rows.unit[lane + i / Width];
  });
  if (!pass.is_first)
    for_each_value([&](Floats& value, int i) RG_LAMBDA { value += load(partial + i * kLanes); });
  if (pass.is_last) return finish<Width>(values, pass.product, row, col);
  for_each_value([&](Floats& value, int i) RG_LAMBDA { store(partial + i * kLanes, value); });
}

// Rows `top` to `bottom` of two vectors of columns, a chunk at a time, so that its right lines stay
// in L1.
template <bool Winograd>
void multiply_strip(const std::vector<Pass>& passes, int64_t top, int64_t bottom, int64_t col) {
  const Blocks& out = passes[0].product.out;
  const int64_t first = out.symmetric ? std::max(top, col) : top;
  const int64_t narrow_end = col + kLanes >= out.cols ? bottom : out.symmetric ? col + kLanes : 0;
  alignas(64) float partial[kMaxTaskRows * kSpan];
  for (const Pass& pass : passes) {
    int64_t row = first;
    for (; row < std::min(narrow_end, bottom); row += Tile<1>::kRows) {
      multiply_tile<1, Winograd>(pass, row, col, partial + (row - first) * kSpan);
    }
    for (; row < bottom; row += Tile<2>::kRows) {
      multiply_tile<2, Winograd>(pass, row, col, partial + (row - first) * kSpan);
    }
  }
}

}  // namespace

void multiply(Team& team, const Product& product) {
  const Packed &left = product.left, &right = product.right;
  std::vector<Pass> passes;
  for (int64_t chunk = 0, chunks = left.chunks(); chunk < chunks; ++chunk) {
    passes.push_back({product, pairs_in(left.depth_of(chunk)), left.chunk_start(chunk),
                      right.chunk_start(chunk), left.panel_words(), right.panel_words(), chunk == 0,
                      chunk + 1 == chunks});
  }
  const auto strip = uses_winograd() ? multiply_strip<kMayUseWinograd> : multiply_strip<false>;

  const int64_t rows = product.out.rows, cols = product.out.cols;
  const bool lower = product.out.symmetric;
  // A tile's arithmetic is the same in any task, so the cut may follow the team's size.
  const int64_t strips = ceil_div(cols, kTaskCols * (lower ? 2 : 1));
  const int64_t fair = rows * strips / (kTasksPerThread * team.expected_size());
  const int64_t height = std::clamp(round_up(fair, kTaskCols), kTaskCols, kMaxTaskRows);
  const auto tasks_across = [&](int64_t top) {
    return ceil_div(lower ? std::min(rows, top + height) : cols, kTaskCols);
  };
  int64_t tasks = 0;
  for (int64_t top = 0; top < rows; top += height) tasks += tasks_across(top);
  team.parallel_for(tasks, [&](int64_t task) {
    int64_t top = 0;
    for (; task >= tasks_across(top); top += height) task -= tasks_across(top);
    const int64_t end = std::min(cols, (task + 1) * kTaskCols);
    for (int64_t col = task * kTaskCols; col < end; col += kSpan) {
      strip(passes, top, std::min(rows, top + height), col);
    }
  });
}

}  // namespace rg::RG_ISA

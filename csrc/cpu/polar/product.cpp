#include "cpu/polar/product.h"

namespace rg::RG_ISA {
namespace {

// A register tile is this many rows by two vectors: half of the registers.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
// A task's left lines stay in L2 while the tasks beside it go by.
constexpr int64_t kMaxTaskRows = 256;
constexpr int64_t kTaskCols = 32;
constexpr int64_t kTasksPerThread = 3;
// The matrices of a shallower product are in L2 already.
constexpr int64_t kPrefetchPairs = 100;

// One chunk of a product, flattened for the inner loops.
struct Pass {
  Product product;
  int64_t pairs;
  uint32_t *left, *right;
  int64_t left_words, right_words;
};

// The operands of a tile that is `Width` vectors wide, as kRows by two vectors. A tile of one
// vector would wait for its loads, so it takes two rows at a time, against its even and its odd
// columns.
template <int Width>
struct Operands {
  static constexpr int kRows = kTileRows * Width / 2;
  using Sums = Words[kRows][2];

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

  RG_INLINE void add_one_pair(Sums& sums) {
    const Words b[] = {column(0, 0), column(0, 1)};
    RG_UNROLL for (int i = 0; i < kRows; ++i) {
      const Words a = row(0, i);
      RG_UNROLL for (int j = 0; j < 2; ++j) add_pair_products(sums[i][j], a, b[j]);
    }
    advance(1);
  }

  // (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1, and the last two are the panels' biases.
  RG_INLINE void add_two_pairs(Sums& sums) {
    const Words b0[] = {column(0, 0), column(0, 1)}, b1[] = {column(1, 0), column(1, 1)};
    RG_UNROLL for (int i = 0; i < kRows; ++i) {
      const Words a0 = row(0, i), a1 = row(1, i);
      RG_UNROLL for (int j = 0; j < 2; ++j) {
        add_pair_products(sums[i][j], add_pairs(a0, b1[j]), add_pairs(a1, b0[j]));
      }
    }
    advance(2);
  }

  // Vector j of the tile's row i.
  static RG_INLINE Floats result(const Sums& sums, int i, int j) {
    const auto floats = [&](int i, int j)
                            RG_LAMBDA { return __builtin_convertvector(Ints(sums[i][j]), Floats); };
    if (Width == 2) return floats(i, j);
    const Floats even = floats(i / 2, 0), odd = floats(i / 2, 1);
    return i % 2 ? join_halves<1, 1>(even, odd, kEachLane)
                 : join_halves<1, 0>(even, odd, kEachLane);
  }
};

// Where a tile lies in any matrix that is laid out as the output.
template <int Width>
struct Place {
  int64_t corner, across, stride;

  RG_INLINE Place(const Blocks& out, int64_t row, int64_t col)
      : corner(out.offset(row, col)),
        across(out.offset(row, col + kLanes) - corner),
        stride(out.stride) {}

  // Calls visit(i, j, address) for each of the tile's vectors.
  template <class T, class Visit>
  RG_INLINE void for_each(T* matrix, const Visit& visit) const {
    matrix += corner;
    RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
      T* const row = next_row(matrix, stride);
      RG_UNROLL for (int j = 0; j < Width; ++j) visit(i, j, row + j * across);
    }
  }
};

template <int Width>
using Tile = Floats[kTileRows][Width];

template <int Width>
RG_INLINE void add_scaled(Tile<Width>& tile, Place<Width> place, const float* matrix,
                          float weight) {
  place.for_each(matrix, [&](int i, int j, const float* from)
                             RG_LAMBDA { tile[i][j] += weight * load(from); });
}

template <int Width>
RG_INLINE void add_addend(Tile<Width>& tile, Place<Width> place, const Addend& addend, float alpha,
                          int64_t row, int64_t col) {
  float weight = addend.weight;
  if (const float* by_row = addend.by_row) {
    place.for_each(addend.entries, [&](int i, int j, const float* from) RG_LAMBDA {
      tile[i][j] += (weight + alpha * broadcast(by_row[row + i])) * load(from);
    });
    weight = 0;
  }
  if (const float* by_column = addend.by_column) {
    Floats weights[Width];
    RG_UNROLL for (int j = 0; j < Width; ++j) {
      weights[j] = weight + alpha * load(by_column + col + j * kLanes);
    }
    place.for_each(addend.entries, [&](int i, int j, const float* from)
                                       RG_LAMBDA { tile[i][j] += weights[j] * load(from); });
  } else if (weight != 0) {
    add_scaled(tile, place, addend.entries, weight);
  }
}

// Adds the addends to `tile` and stores it.
template <int Width>
RG_INLINE void finish_tile(Tile<Width>& tile, const Product& product, int64_t row, int64_t col) {
  const Place<Width> place(product.out, row, col);
  const auto save = [&](float* matrix) RG_LAMBDA {
    place.for_each(matrix, [&](int i, int j, float* to) RG_LAMBDA { store(to, tile[i][j]); });
  };
  _Pragma("GCC unroll 1") for (const Addend& addend : product.addends) {
    if (!addend.entries) break;
    add_addend(tile, place, addend, product.alpha, row, col);
  }
  if (!product.twin) return save(product.out.data);

  // Either output may be an addend, so neither is written until both are known.
  Tile<Width> first;
  RG_UNROLL for (int i = 0; i < kTileRows * Width; ++i) first[i / Width][i % Width] =
      tile[i / Width][i % Width];
  _Pragma("GCC unroll 1") for (const Addend& addend : product.addends) {
    if (addend.entries) add_scaled(tile, place, addend.entries, addend.twin_change);
  }
  save(product.twin);
  place.for_each(product.out.data,
                 [&](int i, int j, float* to) RG_LAMBDA { store(to, first[i][j]); });
}

// The hardware would not fetch the epilogue's lines in time.
template <int Width>
RG_INLINE void prefetch_tile(const Product& product, int64_t row, int64_t col) {
  const Place<Width> place(product.out, row, col);
  const auto fetch = [](int, int, const float* line) RG_LAMBDA { __builtin_prefetch(line, 0, 2); };
  place.for_each(product.out.data, fetch);
  _Pragma("GCC unroll 1") for (const Addend& addend : product.addends) {
    if (addend.entries && addend.entries != product.out.data) place.for_each(addend.entries, fetch);
  }
}

template <int Width, bool Winograd>
__attribute__((noinline)) void multiply_tile(const Pass& pass, int64_t row, int64_t col) {
  const int64_t lane = uint64_t(row) % kLanes, right_words = pass.right_words;
  const Panel rows = panel_at(pass.left + uint64_t(row) / kLanes * pass.left_words);
  const Panel cols = panel_at(pass.right + uint64_t(col) / kLanes * right_words);
  if (pass.pairs >= kPrefetchPairs) prefetch_tile<Width>(pass.product, row, col);

  const Operands<Width> biases{rows.bias + lane, cols.bias, right_words};
  typename Operands<Width>::Sums sums;
  RG_UNROLL for (int i = 0; i < biases.kRows; ++i) {
    RG_UNROLL for (int j = 0; j < 2; ++j) {
      sums[i][j] = Winograd ? -biases.column(0, j) - biases.row(0, i) : Words{};
    }
  }
  Operands<Width> operands{rows.pairs + lane, cols.pairs, right_words};
  int64_t pairs = pass.pairs;
  // Two pairs in Winograd's form and one plain keep all four pipes full.
  for (; Winograd && pairs >= 3; pairs -= 3) {
    operands.add_two_pairs(sums);
    operands.add_one_pair(sums);
  }
  for (; pairs > 0; --pairs) operands.add_one_pair(sums);

  Tile<Width> tile;
  RG_UNROLL for (int j = 0; j < Width; ++j) {
    const Floats units = pass.product.alpha * load(cols.unit + j * right_words);
    RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
      tile[i][j] = operands.result(sums, i, j) * units * rows.unit[lane + i];
    }
  }
  finish_tile(tile, pass.product, row, col);
}

template <bool Winograd>
void multiply_chunk(Team& team, const Pass& pass) {
  const int64_t rows = pass.product.out.rows, cols = pass.product.out.cols;
  const bool lower = pass.product.out.symmetric;
  // Sums are exact, so the cut may follow the team's size.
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
    const int64_t bottom = std::min(rows, top + height);
    const int64_t left = task * kTaskCols, right = std::min(cols, left + kTaskCols);
    for (int64_t col = left; col < right; col += 2 * kLanes) {
      for (int64_t row = lower ? std::max(top, col) : top; row < bottom; row += kTileRows) {
        if (col + kLanes >= cols || (lower && col + kLanes > row)) {
          multiply_tile<1, Winograd>(pass, row, col);
        } else {
          multiply_tile<2, Winograd>(pass, row, col);
        }
      }
    }
  });
}

}  // namespace

void multiply(Team& team, const Product& product) {
  const Packed &left = product.left, &right = product.right;
  Product later{product.out, left, right, product.alpha, {{product.out.data, 1}}, product.twin};
  if (product.twin) {
    later.addends[0].twin_change = -1;
    later.addends[1] = {product.twin, 0, nullptr, nullptr, 1};
  }
  for (int64_t chunk = 0; chunk < left.chunks(); ++chunk) {
    const Pass pass{chunk == 0 ? product : later, ceil_div(left.depth_of(chunk), 2),
                    left.chunk_start(chunk),      right.chunk_start(chunk),
                    left.panel_words(),           right.panel_words()};
    uses_winograd() ? multiply_chunk<true>(team, pass) : multiply_chunk<false>(team, pass);
  }
}

}  // namespace rg::RG_ISA

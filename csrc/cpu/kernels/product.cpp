#include "cpu/kernels/product.h"

namespace rg::RG_ISA {
namespace {

// A register tile is this many rows by two vectors: half of the registers.
constexpr int kTileRows = kLanes == 16 ? 8 : 4;
// A task's left lines stay in L2 while the tasks beside it go by.
constexpr int64_t kMaxTaskRows = 256;
constexpr int64_t kTaskCols = 32;
// The matrices of a shallower product are in L2 already.
constexpr int64_t kPrefetchPairs = 100;

// One chunk of a product, flattened for the inner loops.
struct Pass {
  float* out;
  int64_t stride, pairs;
  uint32_t *left, *right;
  int64_t left_words, right_words;
  float alpha;
  Addend by_row, by_column;
};

template <int Width>
using Sums = Words[kTileRows][Width];

template <int Width>
RG_INLINE void add_one_pair(Sums<Width>& sums, const uint32_t* left, const uint32_t* right,
                            int64_t right_words) {
  Words columns[Width];
  RG_UNROLL for (int j = 0; j < Width; ++j) columns[j] = load(right + j * right_words);
  RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
    const Words row = broadcast(left[i]);
    RG_UNROLL for (int j = 0; j < Width; ++j) add_pair_products(sums[i][j], row, columns[j]);
  }
}

// (a0 + b1)(a1 + b0) = a0 b0 + a1 b1 + a0 a1 + b0 b1, and the last two are the panels' biases.
template <int Width>
RG_INLINE void add_two_pairs(Sums<Width>& sums, const uint32_t* left, const uint32_t* right,
                             int64_t right_words) {
  Words b0[Width], b1[Width];
  RG_UNROLL for (int j = 0; j < Width; ++j) {
    b0[j] = load(right + j * right_words);
    b1[j] = load(right + j * right_words + kLanes);
  }
  RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
    const Words a0 = broadcast(left[i]), a1 = broadcast(left[i + kLanes]);
    RG_UNROLL for (int j = 0; j < Width; ++j) {
      add_pair_products(sums[i][j], add_pairs(a0, b1[j]), add_pairs(a1, b0[j]));
    }
  }
}

// The epilogue's lines are a row apart, and the hardware would not fetch them in time.
RG_INLINE void prefetch_tile(const float* corner, int64_t stride) {
  RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
    RG_UNROLL for (int j = 0; j < 2 * kLanes; j += 16)
        __builtin_prefetch(corner + i * stride + j, 0, 2);
  }
}

template <int Width, bool Winograd>
__attribute__((noinline)) void multiply_tile(const Pass& pass, int64_t row, int64_t col) {
  const int64_t lane = row % kLanes, right_words = pass.right_words;
  const Panel rows = panel_at(pass.left + row / kLanes * pass.left_words);
  const Panel cols = panel_at(pass.right + col / kLanes * right_words);

  const int64_t stride = pass.stride, corner = row * stride + col;
  if (pass.pairs >= kPrefetchPairs) {
    prefetch_tile(pass.out + corner, stride);
    if (pass.by_row.entries) prefetch_tile(pass.by_row.entries + corner, stride);
    if (pass.by_column.entries) prefetch_tile(pass.by_column.entries + corner, stride);
  }

  Sums<Width> sums;
  RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
    RG_UNROLL for (int j = 0; j < Width; ++j) {
      sums[i][j] = Winograd ? -load(cols.bias + j * right_words) - rows.bias[lane + i] : Words{};
    }
  }
  const uint32_t *left = rows.pairs + lane, *right = cols.pairs;
  int64_t pairs = pass.pairs;
  // Two pairs in Winograd's form and one plain keep all four pipes full.
  for (; Winograd && pairs >= 3; pairs -= 3, left += 3 * kLanes, right += 3 * kLanes) {
    add_two_pairs<Width>(sums, left, right, right_words);
    add_one_pair<Width>(sums, left + 2 * kLanes, right + 2 * kLanes, right_words);
  }
  for (; pairs > 0; --pairs, left += kLanes, right += kLanes) {
    add_one_pair<Width>(sums, left, right, right_words);
  }

  const float alpha = pass.alpha;
  Floats tile[kTileRows][Width];
  RG_UNROLL for (int j = 0; j < Width; ++j) {
    const Floats units = alpha * load(cols.unit + j * right_words);
    RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
      tile[i][j] = __builtin_convertvector(Ints(sums[i][j]), Floats) * units * rows.unit[lane + i];
    }
  }
  if (const Addend addend = pass.by_row; addend.entries) {
    RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
      const float weight = addend.constant + (addend.weights ? alpha * addend.weights[row + i] : 0);
      RG_UNROLL for (int j = 0; j < Width; ++j) {
        tile[i][j] += weight * load(addend.entries + corner + i * stride + j * kLanes);
      }
    }
  }
  if (const Addend addend = pass.by_column; addend.entries) {
    RG_UNROLL for (int j = 0; j < Width; ++j) {
      const Floats weights = addend.constant + alpha * load(addend.weights + col + j * kLanes);
      RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
        tile[i][j] += weights * load(addend.entries + corner + i * stride + j * kLanes);
      }
    }
  }
  float* out = pass.out + corner;
  RG_UNROLL for (int i = 0; i < kTileRows; ++i) {
    RG_UNROLL for (int j = 0; j < Width; ++j) store(out + i * stride + j * kLanes, tile[i][j]);
  }
}

template <bool Winograd>
void multiply_chunk(Team& team, const Product& product, const Pass& pass) {
  const int64_t rows = product.out.rows, cols = product.out.cols;
  const int64_t height = std::min(kMaxTaskRows, round_up(ceil_div(rows, 4), kTaskCols));
  const auto tasks_across = [&](int64_t top) {
    return ceil_div(product.lower ? std::min(rows, top + height) : cols, kTaskCols);
  };
  int64_t tasks = 0;
  for (int64_t top = 0; top < rows; top += height) tasks += tasks_across(top);
  team.parallel_for(tasks, [&](int64_t task) {
    int64_t top = 0;
    for (; task >= tasks_across(top); top += height) task -= tasks_across(top);
    const int64_t bottom = std::min(rows, top + height);
    const int64_t left = task * kTaskCols, right = std::min(cols, left + kTaskCols);
    for (int64_t col = left; col < right; col += 2 * kLanes) {
      for (int64_t row = product.lower ? std::max(top, col) : top; row < bottom; row += kTileRows) {
        if (col + kLanes >= cols || (product.lower && col + kLanes > row)) {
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
  for (int64_t chunk = 0; chunk < left.chunks(); ++chunk) {
    const Addend so_far{product.out.data, nullptr, 1};
    const Pass pass{product.out.data,
                    product.out.stride,
                    ceil_div(left.depth_of(chunk), 2),
                    left.chunk_start(chunk),
                    right.chunk_start(chunk),
                    left.panel_words(),
                    right.panel_words(),
                    product.alpha,
                    chunk == 0 ? product.by_row : so_far,
                    chunk == 0 ? product.by_column : Addend{}};
    if (uses_winograd()) {
      multiply_chunk<true>(team, product, pass);
    } else {
      multiply_chunk<false>(team, product, pass);
    }
  }
}

}  // namespace rg::RG_ISA

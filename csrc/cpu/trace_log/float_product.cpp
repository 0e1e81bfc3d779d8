#include "cpu/trace_log/float_product.h"

namespace rg::RG_ISA {
namespace {

// Lines are packed this many entries at a time, in panels of a vector's width: a panel stays in L1.
constexpr int64_t kChunk = 256;
// A task's side. Its right panels stay in L2.
constexpr int64_t kTaskSide = 192;
// A register tile is this many rows by three vectors: three quarters of the registers.
template <class T>
constexpr int kTileRows = std::min(kLanesOf<T>, kLanes == 16 ? 8 : 4);

// Entry k of line i goes to panels[(i / lanes * depth + k) * lanes + i % lanes].
template <class T>
void pack_rows(Lines lines, int64_t line, int64_t first, int64_t depth, T* panel) {
  constexpr int lanes = kLanesOf<T>;
  for_each_vector<T>(0, depth, [&](int64_t k, int count) RG_LAMBDA {
    Vec<T> block[lanes];
    RG_UNROLL for (int i = 0; i < lanes; ++i) {
      const int64_t at = (line + i) * lines.stride + first + k;
      block[i] = line + i < lines.count ? load_widened<T>(lines.array, at, count) : Vec<T>{};
    }
    if constexpr (std::is_same_v<T, float>) {
      transpose(block);
      for (int j = 0; j < count; ++j) store(panel + (k + j) * lanes, block[j]);
    } else {
      for (int j = 0; j < count; ++j) {
        RG_UNROLL for (int i = 0; i < lanes; ++i) panel[(k + j) * lanes + i] = block[i][j];
      }
    }
  });
}

template <class T>
void pack_lines(Team& team, Lines shared, int64_t first, int64_t depth, T* panels) {
  team.parallel_for(ceil_div(shared.count, kTaskSide), [&](int64_t task) {
    const Lines lines = shared;
    const int64_t begin = task * kTaskSide, end = std::min(lines.count, begin + kTaskSide);
    if (lines.are_rows) {
      for (int64_t line = begin; line < end; line += kLanesOf<T>) {
        pack_rows(lines, line, first, depth, panels + line * depth);
      }
      return;
    }
    // A few rows at a time, since all panels fall in the same sets of the cache.
    for (int64_t top = 0; top < depth; top += 8) {
      for_each_vector<T>(begin, end, [&](int64_t line, int count) RG_LAMBDA {
        for (int64_t k = top; k < std::min(depth, top + 8); ++k) {
          store(panels + line * depth + k * kLanesOf<T>,
                load_widened<T>(lines.array, (first + k) * lines.stride + line, count));
        }
      });
    }
  });
}

template <class T>
struct Chunk {
  View<T> out;
  const T *left, *right;
  int64_t depth;
  bool accumulate;
};

template <class T, int Width>
__attribute__((noinline)) void multiply_tile(const Chunk<T>& chunk, int64_t row, int64_t col) {
  constexpr int lanes = kLanesOf<T>, height = kTileRows<T>;
  const View<T> out = chunk.out;
  const int64_t panel = chunk.depth * lanes;
  const T* left = chunk.left + row / lanes * panel + row % lanes;
  const T* right = chunk.right + col / lanes * panel;
  RG_UNROLL for (int i = 0; i < height; ++i) {
    RG_UNROLL for (int j = 0; j < Width; ++j) __builtin_prefetch(out.at(row + i, col + j * lanes));
  }
  Vec<T> sums[height][Width] = {};
  for (int64_t k = 0; k < panel; k += lanes) {
    Vec<T> columns[Width];
    RG_UNROLL for (int j = 0; j < Width; ++j) columns[j] = load(right + j * panel + k);
    RG_UNROLL for (int i = 0; i < height; ++i) {
      RG_UNROLL for (int j = 0; j < Width; ++j) sums[i][j] += left[k + i] * columns[j];
    }
  }
  const int last = std::min<int64_t>(lanes, out.cols - col - (Width - 1) * lanes);
  RG_UNROLL for (int i = 0; i < height; ++i) {
    if (row + i >= out.rows) break;
    RG_UNROLL for (int j = 0; j < Width; ++j) {
      T* at = out.at(row + i, col + j * lanes);
      const int count = j + 1 < Width ? lanes : last;
      store(at, chunk.accumulate ? sums[i][j] + load(at, count) : sums[i][j], count);
    }
  }
}

template <class T>
void multiply_chunk(Team& team, const Chunk<T>& chunk, bool lower) {
  constexpr int lanes = kLanesOf<T>;
  const int64_t rows = chunk.out.rows, cols = chunk.out.cols, across = ceil_div(cols, kTaskSide);
  team.parallel_for(ceil_div(rows, kTaskSide) * across, [&](int64_t task) {
    const int64_t top = task / across * kTaskSide, left = task % across * kTaskSide;
    for (int64_t row = top; row < std::min(rows, top + kTaskSide); row += kTileRows<T>) {
      const int64_t right = std::min(left + kTaskSide, lower ? round_up(row + 1, lanes) : cols);
      for (int64_t col = left; col < right; col += 3 * lanes) {
        switch (ceil_div(right - col, lanes)) {
          case 1:
            multiply_tile<T, 1>(chunk, row, col);
            break;
          case 2:
            multiply_tile<T, 2>(chunk, row, col);
            break;
          default:
            multiply_tile<T, 3>(chunk, row, col);
        }
      }
    }
  });
}

// Without `right`, the lower part of `left` with itself.
template <class T>
void multiply_in_chunks(Team& team, View<T> out, Lines left, const Lines* right, int64_t depth,
                        T* scratch) {
  T* right_panels = right ? scratch + product_scratch(left.count, 0) : scratch;
  const int64_t size = round_up(ceil_div(depth, ceil_div(depth, kChunk)), kLanes);
  for (int64_t first = 0; first < depth; first += size) {
    const int64_t length = std::min(size, depth - first);
    pack_lines(team, left, first, length, scratch);
    if (right) pack_lines(team, *right, first, length, right_panels);
    multiply_chunk<T>(team, {out, scratch, right_panels, length, first > 0}, !right);
  }
}

}  // namespace

int64_t product_scratch(int64_t left_lines, int64_t right_lines) {
  return (round_up(left_lines, kLanes) + round_up(right_lines, kLanes)) * kChunk;
}

template <class T>
void multiply_lines(Team& team, View<T> out, Lines left, Lines right, int64_t depth, T* scratch) {
  multiply_in_chunks(team, out, left, &right, depth, scratch);
}

template <class T>
void lower_gram(Team& team, View<T> out, Lines lines, int64_t depth, T* scratch) {
  multiply_in_chunks(team, out, lines, nullptr, depth, scratch);
}

template void multiply_lines(Team&, View<float>, Lines, Lines, int64_t, float*);
template void multiply_lines(Team&, View<double>, Lines, Lines, int64_t, double*);
template void lower_gram(Team&, View<float>, Lines, int64_t, float*);
template void lower_gram(Team&, View<double>, Lines, int64_t, double*);

}  // namespace rg::RG_ISA

// Passes over a matrix, a vector at a time, shared among a team.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "cpu/plans.h"
#include "cpu/simd/arrays.h"
#include "cpu/thread_pool.h"

namespace rg::RG_ISA {

// Entries in a task: long enough for the prefetcher, short enough to share a 512 x 512 matrix.
constexpr int64_t kSweepTask = 16384;

template <class T>
struct View {
  T* data;
  int64_t rows, cols, stride;

  RG_INLINE T* at(int64_t row, int64_t col) const { return data + row * stride + col; }
  View block(int64_t row, int64_t col, int64_t height, int64_t width) const {
    return {at(row, col), height, width, stride};
  }
};

// A tall thin matrix as one row, where `x` and the arrays swept beside it have no gaps, so that its
// vectors are full. The view's offsets still hold.
template <class T>
View<T> joined(View<T> x, int64_t other_stride) {
  if (x.cols > kMaxThin || x.stride != x.cols || other_stride != x.cols) return x;
  return {x.data, 1, x.rows * x.cols, x.rows * x.cols};
}

// A job that makes a few passes over memory and needs no scratch.
inline Job sweep_job(int64_t entries) { return {0, 2.0 * entries}; }

// Calls visit(col, count) for each vector from `first` to `last`; the last may be short.
template <class T, class Visit>
RG_INLINE void for_each_vector(int64_t first, int64_t last, const Visit& visit) {
  int64_t col = first;
  for (; col + kLanesOf<T> <= last; col += kLanesOf<T>) visit(col, kLanesOf<T>);
  if (col < last) visit(col, int(last - col));
}

// Calls visit(row, col, count, sum) over a matrix, and returns the total of what it added to `sum`.
// The partial sums are cut by shape and added in order, so any team gets the same bits.
template <class T, class Visit>
double sweep(Team& team, int64_t rows, int64_t cols, const Visit& visit) {
  const int64_t height = std::max<int64_t>(1, kSweepTask / cols);
  const int64_t pieces = ceil_div(cols, kSweepTask);
  std::vector<double> sums(ceil_div(rows, height) * pieces);
  team.parallel_for(sums.size(), [&](int64_t task) {
    const Visit local = visit;  // in registers, where no store can alias it
    const int64_t top = task / pieces * height, bottom = std::min(rows, top + height);
    const int64_t left = task % pieces * kSweepTask, right = std::min(cols, left + kSweepTask);
    Wide<T> sum;
    for (int64_t row = top; row < bottom; ++row) {
      for_each_vector<T>(left, right,
                         [&](int64_t col, int count) RG_LAMBDA { local(row, col, count, sum); });
    }
    sums[task] = sum.total();
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace rg::RG_ISA

// A matrix product in float32 or float64, for the trace-log geometry: int16 is too coarse for it.
#pragma once

#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

// One factor of a product: `count` lines of any dtype.
struct Lines {
  Array array;
  int64_t count, stride;
  bool are_rows;  // each line is contiguous; otherwise the lines are an array's columns
};

template <class T>
Array array_of(T* data) {
  return {data, sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32};
}

// As `load`, but a float64 vector may come from a narrower array.
template <class T>
RG_INLINE Vec<T> load_widened(Array array, int64_t at, int count) {
  if constexpr (std::is_same_v<T, double>) {
    if (array.dtype != DType::kFloat64) return Wide<float>(load<float>(array, at, count)).parts[0];
  }
  return load<T>(array, at, count);
}

// How many entries of scratch a product with this many lines in its two factors needs.
int64_t product_scratch(int64_t left_lines, int64_t right_lines);

// out[i][j] = <left line i, right line j>, over lines of `depth` entries.
template <class T>
void multiply_lines(Team& team, View<T> out, Lines left, Lines right, int64_t depth, T* scratch);

// The same for a factor with itself, on and below the diagonal, in whole blocks of kLanesOf<T>.
// `out` may be padded to such blocks, and is zero there.
template <class T>
void lower_gram(Team& team, View<T> out, Lines lines, int64_t depth, T* scratch);

}  // namespace rg::RG_ISA

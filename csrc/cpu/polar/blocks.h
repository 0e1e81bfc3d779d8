// A float32 matrix as the products and the packing see it: whole blocks of kLanes x kLanes.
#pragma once

#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

struct Blocks {
  float* data;
  int64_t rows, cols;
  int64_t stride;  // from one row of a block to the next
  // A symmetric matrix holds only the blocks on and below its diagonal, column after column.
  bool symmetric;

  Blocks(View<float> x) : Blocks(x.data, x.rows, x.cols, x.stride, false) {}

  static Blocks take_symmetric(Arena& arena, int64_t size) {
    const int64_t padded = round_up(size, kLanes);
    return {arena.take<float>(padded * (padded + kLanes) / 2), size, size, kLanes, true};
  }

  // `col` is a block's first.
  RG_INLINE int64_t offset(int64_t row, int64_t col) const {
    return row * stride + (symmetric ? col * (round_up(rows, kLanes) - (col + kLanes) / 2) : col);
  }
  RG_INLINE float* at(int64_t row, int64_t col) const { return data + offset(row, col); }

 private:
  Blocks(float* data, int64_t rows, int64_t cols, int64_t stride, bool symmetric)
      : data(data), rows(rows), cols(cols), stride(stride), symmetric(symmetric) {}
};

// Returns `row` and moves it on. The compiler would otherwise work out every row's address
// beforehand, and run out of registers.
template <class T>
RG_INLINE T* next_row(T*& row, int64_t stride) {
  T* const current = row;
  row += stride;
  asm("" : "+r"(row));
  return current;
}

}  // namespace rg::RG_ISA

// The int16 matrix product, with its epilogue.
#pragma once

#include "cpu/kernels/pack.h"

namespace rg::RG_ISA {

// A float32 matrix with the output's shape and stride, scaled line by line and added to it.
struct Addend {
  const float* entries = nullptr;
  const float* weights = nullptr;  // taken times alpha, plus `constant`; null counts as zeros
  float constant = 0;
};

// out[i][j] = alpha <left line i, right line j> + by_row[i][j] w(i) + by_column[i][j] w(j).
// The addends may be `out` itself.
struct Product {
  View<float> out;  // padded to whole blocks of kLanes
  Packed left, right;
  float alpha = 1;
  bool lower = false;  // only the blocks on and below the diagonal
  Addend by_row = {}, by_column = {};
};

void multiply(Team& team, const Product& product);

}  // namespace rg::RG_ISA

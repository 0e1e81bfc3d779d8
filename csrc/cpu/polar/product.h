// The int16 matrix product, with its epilogue.
#pragma once

#include "cpu/polar/pack.h"

namespace rg::RG_ISA {

// A float32 matrix that is laid out as the output is, and may be the output. Its entry (i, j) is
// added times weight + alpha (by_row[i] + by_column[j]), where null counts as zeros.
struct Addend {
  const float* entries = nullptr;
  float weight = 0;
  const float *by_row = nullptr, *by_column = nullptr;
  float twin_change = 0;  // to the weight, for the twin
};

constexpr int kMaxAddends = 3;

// out[i][j] = alpha <left line i, right line j> + the addends, of which the unused come last.
struct Product {
  Blocks out;
  Packed left, right;
  float alpha = 1;
  Addend addends[kMaxAddends] = {};
  float* twin = nullptr;  // a second output of the same sums, which may be an addend too
};

void multiply(Team& team, const Product& product);

}  // namespace rg::RG_ISA

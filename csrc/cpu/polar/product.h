// The int16 matrix product, with its epilogue.
#pragma once

#include "cpu/polar/pack.h"

namespace rg::RG_ISA {

// A float32 matrix that is laid out as the output is, and may be the output. Null is none.
struct Addend {
  const float* entries = nullptr;
  float weight = 0;
  float twin_change = 0;  // to the weight, for the twin
};

// An addend whose entry (i, j) also has alpha times factors[i], or factors[j], in its weight.
struct ScaledAddend : Addend {
  const float* factors = nullptr;
};

// out[i][j] = alpha <left line i, right line j> + the addends.
struct Product {
  Blocks out;
  Packed left, right;
  float alpha;
  ScaledAddend by_row, by_column;
  Addend plain[2];        // the second only with a twin; with one scaled addend, neither
  float* twin = nullptr;  // a second output of the same sums. It needs every addend.

  Product(Blocks out, Packed left, Packed right, float alpha)
      : out(out), left(left), right(right), alpha(alpha) {}
};

void multiply(Team& team, const Product& product);

}  // namespace rg::RG_ISA

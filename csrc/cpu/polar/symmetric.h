// Symmetric matrices that commute, such as the polynomials of one Gram matrix, and their products.
#pragma once

#include <initializer_list>

#include "cpu/polar/product.h"

namespace rg::RG_ISA {

// The diagonal is kept apart, in float32: it is often far larger than the rest of its row, and
// would take most of int16's range.
class Symmetric {
 public:
  // A matrix that is added to a product, and to the product's twin.
  struct Term {
    const Symmetric& matrix;
    double weight, twin_weight = 0;
  };
  // alpha x y + the terms + constant, where one term may be a third matrix. With a twin,
  // two are.
  struct Formula {
    double alpha;
    const Symmetric &x, &y;
    std::initializer_list<Term> terms = {};
    double constant = 0, twin_constant = 0;
  };

  Blocks rest;
  float* diagonal;
  Packed packed;

  Symmetric(Arena& arena, int64_t size);

  // Zeroes the rows that pad the matrix and that no product writes.
  void clear_padding();
  // This and `twin` may be in the formula.
  void assign(Team& team, const Formula& formula, Symmetric* twin = nullptr);
  // After products have filled `rest` with the whole matrix.
  void finish(Team& team);

 private:
  void split_diagonal(int64_t first, Floats extra);
};

}  // namespace rg::RG_ISA

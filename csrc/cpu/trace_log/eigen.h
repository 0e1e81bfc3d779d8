// The eigenvalues of a symmetric matrix, and only those eigenvectors that are asked for.
//
// LAPACK solves the tridiagonal problem. The reflections to that form and back are vector loops
// here, because they make one pass over the matrix where sytrd and ormtr make several.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

template <class T>
class Eigenproblem {
 public:
  Eigenproblem(int64_t size, Arena& arena);

  // To be filled as `lower_gram` does.
  View<T> matrix() const { return matrix_; }

  // Overwrites the matrix. False if LAPACK did not converge.
  bool solve(Team& team, const Lapack& lapack);

  // In ascending order.
  const T* values() const { return values_; }

  // The norm of r = A v - lambda v for eigenpair `index`, as far as LAPACK is the cause. `overlaps`
  // gets <r, v_j> for `count` eigenvectors from `first`.
  double residual(int64_t index, int64_t first, int64_t count, T* overlaps);

  // The eigenvectors of the `count` largest, as rows, in the same order. Call it last.
  View<T> leading_vectors(Team& team, int64_t count);

 private:
  void reduce(Team& team);
  int64_t work_size() const { return 1 + 4 * size_ + size_ * size_; }
  int64_t index_work_size() const { return 3 + 5 * size_; }

  int64_t size_;
  View<T> matrix_;   // later, row k holds the reflector that cleared it
  View<T> vectors_;  // of the tridiagonal matrix, as rows
  T *diagonal_, *beside_, *values_, *spent_, *taus_, *reflectors_, *partial_sums_, *work_;
  int* index_work_;
};

}  // namespace rg::RG_ISA

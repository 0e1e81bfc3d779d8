// NorMuon's factors, from the energy (the sum of squares) of each line of a matrix.
#pragma once

#include <cmath>

#include "common/operands.h"

namespace rg {

// max(x, floor) that keeps a NaN.
template <class T>
RG_INLINE T at_least(T x, T floor) {
  return x < floor ? floor : x;
}

// Takes a row of M to the norm 1.
RG_INLINE double inverse_norm(double energy) { return 1 / at_least(std::sqrt(energy), 1e-6); }

// Neurons lie along the longer side of the logical matrix: its rows, if it is square.
RG_INLINE bool neurons_are_rows(const Matrix& matrix) {
  return matrix.transposed ? matrix.rows > matrix.cols : matrix.rows >= matrix.cols;
}

struct NeuronRule {
  double beta2, width, norm, gain;

  // `energy` is the whole matrix's.
  RG_INLINE NeuronRule(const Matrix& matrix, const Settings& settings, double energy)
      : beta2(settings.beta2),
        width(double(matrix.rows < matrix.cols ? matrix.rows : matrix.cols)),
        norm(std::sqrt(energy)),
        gain(settings.renormalize ? std::sqrt(width) / at_least(norm, 1e-6) : 1) {}

  // Advances a neuron's moment, and returns its factor. Adds its energy after that to `scaled`.
  template <class T>
  RG_INLINE T advance(T& moment, double energy, double& scaled) const {
    energy = gain * gain * energy;
    moment = T(beta2 * moment + (1 - beta2) / width * energy);
    const T factor = 1 / std::sqrt(at_least(moment, T(1e-10)));
    scaled += energy * factor * factor;
    return factor;
  }

  // The common factor that gives the matrix its norm back.
  RG_INLINE double restore(double scaled) const {
    return gain * gain * norm / at_least(std::sqrt(scaled), 1e-10);
  }
};

}  // namespace rg

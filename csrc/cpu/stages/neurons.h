// NorMuon's stages, which scale a matrix line by line. A line is a stored row or a stored column.
#pragma once

#include <cmath>

#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

template <class T>
struct LineFactors {
  const T* factors = nullptr;
  bool by_rows = false;

  RG_INLINE Vec<T> at(int64_t row, int64_t col, int count) const {
    return by_rows ? broadcast(factors[row]) : load(factors + col, count);
  }
};

// Each line's sum of squares.
template <class T>
std::vector<double> line_energies(Team& team, View<T> x, bool by_rows) {
  std::vector<double> energies(by_rows ? x.rows : x.cols);
  if (by_rows) {
    const int64_t height = std::max<int64_t>(1, kSweepTask / x.cols);
    team.parallel_for(ceil_div(x.rows, height), [&](int64_t task) {
      for (int64_t row = task * height; row < std::min(x.rows, (task + 1) * height); ++row) {
        Wide<T> sum;
        for_each_vector<T>(0, x.cols, [&](int64_t col, int count) RG_LAMBDA {
          sum.add_squares(load(x.at(row, col), count));
        });
        energies[row] = sum.total();
      }
    });
    return energies;
  }
  constexpr int64_t kWidth = 256;
  team.parallel_for(ceil_div(x.cols, kWidth), [&](int64_t task) {
    const int64_t left = task * kWidth, width = std::min(kWidth, x.cols - left);
    Wide<T> sums[kWidth / kLanesOf<T>];
    for (int64_t row = 0; row < x.rows; ++row) {
      for_each_vector<T>(0, width, [&](int64_t col, int count) RG_LAMBDA {
        sums[col / kLanesOf<T>].add_squares(load(x.at(row, left + col), count));
      });
    }
    for (int col = 0; col < width; ++col) {
      energies[left + col] = sums[col / kLanesOf<T>][col % kLanesOf<T>];
    }
  });
  return energies;
}

// Scales each logical row of M to the norm |M| / sqrt(rows). Returns the new sum of squares.
template <class T>
double equilibrate(Team& team, View<T> x, bool transposed) {
  const std::vector<double> energies = line_energies(team, x, !transposed);
  const double target =
      std::sqrt(std::accumulate(energies.begin(), energies.end(), 0.0) / energies.size());
  std::vector<T> inverses(energies.size());
  for (size_t i = 0; i < energies.size(); ++i) {
    inverses[i] = T(1 / std::max(std::sqrt(energies[i]), 1e-6));
  }
  const LineFactors<T> lines{inverses.data(), !transposed};
  return sweep<T>(team, x.rows, x.cols,
                  [=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
                    const Vec<T> unit = load(x.at(row, col), count) * lines.at(row, col, count);
                    store(x.at(row, col), unit * T(target), count);
                    sum.add_squares(unit * T(target));
                  });
}

// Neurons lie along the longer side of the logical matrix: its rows, if it is square.
inline bool neurons_are_rows(const Matrix& matrix) {
  return matrix.transposed ? matrix.rows > matrix.cols : matrix.rows >= matrix.cols;
}

// Advances the second moments. Returns each neuron's factor from O to D.
template <class T>
std::vector<T> neuron_factors(Team& team, View<T> x, const Matrix& matrix,
                              const Settings& settings) {
  const std::vector<double> energies = line_energies(team, x, neurons_are_rows(matrix));
  const double width = double(std::min(x.rows, x.cols));
  const double norm = std::sqrt(std::accumulate(energies.begin(), energies.end(), 0.0));
  const double gain = settings.renormalize ? std::sqrt(width) / std::max(norm, 1e-6) : 1;
  T* moments = static_cast<T*>(matrix.second_moment.data);
  std::vector<T> factors(energies.size());
  double scaled_energy = 0;
  for (size_t i = 0; i < factors.size(); ++i) {
    const double energy = gain * gain * energies[i];
    moments[i] = T(settings.beta2 * moments[i] + (1 - settings.beta2) / width * energy);
    factors[i] = 1 / std::sqrt(std::max(moments[i], T(1e-10)));
    scaled_energy += energy * factors[i] * factors[i];
  }
  const T restore = T(gain * gain * norm / std::max(std::sqrt(scaled_energy), 1e-10));
  for (T& factor : factors) factor *= restore;
  return factors;
}

}  // namespace rg::RG_ISA

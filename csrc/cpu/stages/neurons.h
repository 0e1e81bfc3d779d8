// NorMuon's stages, which scale a matrix line by line. A line is a stored row or a stored column.
#pragma once

#include "common/neurons.h"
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
  for (size_t i = 0; i < energies.size(); ++i) inverses[i] = T(inverse_norm(energies[i]));
  const LineFactors<T> lines{inverses.data(), !transposed};
  return sweep<T>(team, x.rows, x.cols,
                  [=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
                    const Vec<T> unit = load(x.at(row, col), count) * lines.at(row, col, count);
                    store(x.at(row, col), unit * T(target), count);
                    sum.add_squares(unit * T(target));
                  });
}

// Advances the second moments. Returns each neuron's factor from O to D.
template <class T>
std::vector<T> neuron_factors(Team& team, View<T> x, const Matrix& matrix,
                              const Settings& settings) {
  const std::vector<double> energies = line_energies(team, x, neurons_are_rows(matrix));
  const NeuronRule rule(matrix, settings, std::accumulate(energies.begin(), energies.end(), 0.0));
  T* moments = static_cast<T*>(matrix.second_moment.data);
  std::vector<T> factors(energies.size());
  double scaled = 0;
  for (size_t i = 0; i < factors.size(); ++i) {
    factors[i] = rule.advance(moments[i], energies[i], scaled);
  }
  const T restore = T(rule.restore(scaled));
  for (T& factor : factors) factor *= restore;
  return factors;
}

}  // namespace rg::RG_ISA

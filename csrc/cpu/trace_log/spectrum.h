// The first stage of a layer's trace-log job: the retained eigenpairs of its Gram matrix, and
// whether they are accurate enough to give the normal.
#pragma once

#include <cfloat>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/trace_log/eigen.h"
#include "cpu/trace_log/float_product.h"

namespace rg::RG_ISA {

// Within this range of the mean eigenvalue, no float32 square or inverse below goes out of range.
constexpr double kLeastMean = 1e-12, kMostMean = 1e12;
// X v_i loses a digit for each two by which lambda_i is below the mean.
constexpr double kLeastOverMean = 1e-6;
// The least share of |G|^2 that may be left once the radial term has cancelled the rest.
constexpr double kLeastUncancelled = 1e-3;
// The largest estimated error of a float32 normal that is accepted; 1e-3 is promised.
constexpr double kFloatError = 1e-4;
// A relative gap narrower than this is no gap: float32 weights do not determine such a subspace.
constexpr double kNarrowestGap = 1e-4;
// The eigenvectors on each side of the rank whose errors are measured.
constexpr int64_t kMeasured = 16;

enum class Verdict { kAccurate, kNeedsFloat64, kDeclined };

// A layer as X, which has at least as many rows as columns.
struct TallForm {
  int64_t height, width, rank;
  Lines rows, columns;

  explicit TallForm(const trace_log::Layer& layer)
      : height(std::max(layer.rows, layer.cols)),
        width(std::min(layer.rows, layer.cols)),
        rank(layer.rank),
        rows{layer.before, height, layer.cols, layer.rows >= layer.cols},
        columns{layer.before, width, layer.cols, !rows.are_rows} {}
};

// What the normal needs of the spectrum. C is the layer's compute type.
template <class C>
struct Basis {
  View<C> vectors;  // as rows
  double* gains;
  double radial = 0;

  Basis(const TallForm& shape, Arena& arena)
      : vectors{arena.take<C>(shape.rank * shape.width), shape.rank, shape.width, shape.width},
        gains(arena.take<double>(shape.rank)) {}
};

// The relative error of the normal, to first order. A perturbation e between two eigenvectors mixes
// them by e over their gap, which matters across the rank, and moves an eigenvalue by e.
//
// The Gram matrix and the reflections are off by about eps times the RMS eigenvalue. LAPACK drops
// terms of up to 4 eps times the largest, but seldom where they matter, so its share is measured.
template <class T>
double float_error(Eigenproblem<T>& problem, int64_t size, int64_t rank) {
  const T* values = problem.values();
  const int64_t first = size - rank;
  const double least = values[first];
  double squares = 0, weight = 0;  // the last retained vector has 1 / weight of |G|^2
  for (int64_t i = 0; i < size; ++i) squares += double(values[i]) * values[i];
  for (int64_t i = first; i < size; ++i) weight += least / values[i];
  const auto gap = [&](int64_t i, int64_t j) {
    return std::max<double>(values[i] - (j < 0 ? 0 : values[j]), kNarrowestGap * least);
  };
  const double rounding = FLT_EPSILON * std::sqrt(squares / size) *
                          (1 / (gap(first, first - 1) * std::sqrt(weight)) + 1 / least);

  const int64_t above = std::min(rank, kMeasured), below = std::min(first, kMeasured);
  double measured_sq = 0;
  for (int64_t i = first; i < first + above; ++i) {
    T overlaps[kMeasured];
    measured_sq +=
        std::pow(problem.residual(i, first - below, below, overlaps) / values[i], 2) / above;
    for (int64_t j = 0; j < below; ++j) {
      measured_sq += 2 * std::pow(overlaps[j] / gap(i, first - below + j), 2) / weight;
    }
  }
  return std::sqrt(rounding * rounding + measured_sq);
}

// Finds the basis and the record's geometry with an eigenproblem in T.
template <class T>
struct SpectrumStage {
  Eigenproblem<T> problem;
  T* panels;

  SpectrumStage(const TallForm& shape, Arena& arena)
      : problem(shape.width, arena), panels(arena.take<T>(product_scratch(shape.width, 0))) {}

  template <class C>
  Verdict run(Team& team, const TallForm& shape, const trace_log::Correction& rule,
              const Lapack& lapack, Basis<C>& basis, trace_log::Record& record) {
    const int64_t size = shape.width, rank = shape.rank;
    lower_gram(team, problem.matrix(), shape.columns, shape.height, panels);
    double energy = 0;
    for (int64_t i = 0; i < size; ++i) energy += *problem.matrix().at(i, i);
    const double mean = energy / size;
    if (!(mean > kLeastMean && mean < kMostMean) || !problem.solve(team, lapack)) {
      return Verdict::kDeclined;
    }
    const T* retained = problem.values() + size - rank;
    if (!(retained[0] > kLeastOverMean * mean)) return Verdict::kDeclined;

    record.smallest = std::sqrt(double(retained[0]));
    record.largest = std::sqrt(double(retained[rank - 1]));
    basis.radial = rule.normalized ? 2 / energy : 0;
    double logs = 0, raw_sq = 0, overlap = 0;  // of the normal without its radial term
    for (int64_t i = 0; i < rank; ++i) {
      const double value = retained[i], floored = std::max(value, rule.ridge * retained[rank - 1]);
      const double gain = basis.gains[i] = 2 / (rank * std::sqrt(value * floored));
      logs += std::log(floored);
      raw_sq += gain * gain * value;
      overlap += gain * value;
    }
    record.coordinate = logs / rank - std::log(rule.normalized ? mean : shape.height);
    const double uncancelled = 1 + basis.radial * (basis.radial * energy - 2 * overlap) / raw_sq;
    if (!(uncancelled > kLeastUncancelled)) return Verdict::kDeclined;
    if (std::is_same_v<T, float> &&
        float_error(problem, size, rank) > kFloatError * std::sqrt(uncancelled)) {
      return Verdict::kNeedsFloat64;
    }

    const View<T> vectors = problem.leading_vectors(team, rank);
    for (int64_t i = 0; i < rank; ++i) std::copy_n(vectors.at(i, 0), size, basis.vectors.at(i, 0));
    return Verdict::kAccurate;
  }
};

}  // namespace rg::RG_ISA

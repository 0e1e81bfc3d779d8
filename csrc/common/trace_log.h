// The trace-log projection: rgkernels/core/correction.py as plain structs, and the arithmetic.
#pragma once

#include <cmath>

#include "common/arithmetic.h"

namespace rg::trace_log {

enum class Mode : int32_t { kTangent, kOneSided, kTracking };

struct Correction {
  Mode mode;
  bool normalized;
  double gamma, scale;
  double max_ratio;  // infinite for no cap
  double ridge;
};

// Sums over a layer's entries. S is double, or a vector of them.
template <class S>
struct Sums {
  S drift, normal_sq, radial, step_sq;

  // `step` is after - before, taken in the compute type.
  RG_INLINE void add(S normal, S before, S step) {
    drift += normal * step;
    normal_sq += normal * normal;
    radial += normal * before;
    step_sq += step * step;
  }
};

struct Record {
  double coordinate, smallest, largest;
  Sums<double> sums;
  double coefficient, factor, capped;
};

// Contiguous matrices. `normal` is float64 for a float64 parameter, and float32 for any other.
struct Layer {
  int64_t rows, cols, rank;
  Array before, param, normal;
  Record* record;
  uint32_t key;  // of a 16-bit parameter's random bits; entry i takes position i
};

constexpr double kVanishing = 1e-12;

// Completes a record that holds its coordinate and sums. A factor of 0 leaves the layer untouched.
RG_INLINE void decide(Record& record, const Correction& rule) {
  const Sums<double> sums = record.sums;
  record.coefficient = record.factor = record.capped = 0;
  const bool finite = (record.coordinate + sums.drift + sums.normal_sq + sums.step_sq) * 0 == 0;
  if (!finite || sums.normal_sq <= kVanishing) return;

  double excess = sums.drift;
  if (rule.mode == Mode::kTracking) excess += rule.gamma * record.coordinate;
  if (rule.mode == Mode::kOneSided && excess > 0) excess = 0;
  record.coefficient = excess / sums.normal_sq;
  record.factor = -rule.scale * record.coefficient;
  const double limit = rule.max_ratio * sqrt(sums.step_sq / sums.normal_sq);  // NaN is no cap
  if (magnitude(record.factor) > limit) {
    record.factor = record.factor < 0 ? -limit : limit;
    record.capped = 1;
  }
}

template <class V, class T>
RG_INLINE V corrected(V after, V normal, T factor) {
  return after + factor * normal;
}

}  // namespace rg::trace_log

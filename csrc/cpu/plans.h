// An iteration's plans, which rgkernels/core/plans.py explains and makes, and which shape takes
// which.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace rg {

using Step = std::array<double, 3>;
struct Pair {
  double t, b[4], u[4], v[4], p[2];
};
struct Factor {
  int32_t restart;  // before this factor
  int32_t paired;
  Step step;
  Pair pair;
};
using Plan = std::vector<Factor>;

enum PlanKind { kSquare, kOblong, kThin, kPlanKinds };

struct Iteration {
  std::array<Plan, kPlanKinds> plans;
  double margin, eps;
};

// A matrix with a side this short is *thin*: it is stored with no padding, and not in int16.
constexpr int kMaxThin = 4;

inline PlanKind plan_kind(int64_t rows, int64_t cols) {
  const int64_t n = std::min(rows, cols), m = std::max(rows, cols);
  if (n <= kMaxThin) return kThin;
  return 8 * m <= 9 * n ? kSquare : kOblong;  // near square, a longer run saves no arithmetic
}

}  // namespace rg

// The polar step where one side is so short that an int16 tile would be mostly padding.
// This is the Gram form of polar.cpp in float64.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

template <int N>
struct Small {
  double at[N][N] = {};

  static Small identity(double scale) {
    Small result;
    for (int i = 0; i < N; ++i) result.at[i][i] = scale;
    return result;
  }
  Small plus(const Small& other, double scale = 1) const {
    Small result = *this;
    for (int i = 0; i < N * N; ++i) result.at[i / N][i % N] += scale * other.at[i / N][i % N];
    return result;
  }
  Small operator*(const Small& other) const {
    Small result;
    for (int i = 0; i < N * N; ++i) {
      for (int k = 0; k < N; ++k) result.at[i / N][i % N] += at[i / N][k] * other.at[k][i % N];
    }
    return result;
  }
};

template <int N>
void thin_polar(Team& team, View<float> x, const Plan& plan, double scale) {
  constexpr int64_t kTask = kSweepTask / N;
  const bool wide = x.rows <= x.cols;
  const int64_t length = wide ? x.cols : x.rows;
  const int64_t along = wide ? 1 : x.stride, across = wide ? x.stride : 1;
  // Calls visit(task, first, count) for each run of short lines.
  const auto for_each_run = [&](const auto& visit) {
    team.parallel_for(ceil_div(length, kTask), [&](int64_t task) {
      visit(task, x.data + task * kTask * along, std::min(kTask, length - task * kTask));
    });
  };

  for (auto factor = plan.begin(); factor != plan.end();) {
    std::vector<Small<N>> parts(ceil_div(length, kTask));
    for_each_run([&](int64_t task, const float* line, int64_t count) {
      Small<N> sum;
      for (; count > 0; --count, line += along) {
        RG_UNROLL for (int i = 0; i < N * N; ++i) {
          sum.at[i / N][i % N] += double(line[i / N * across]) * line[i % N * across];
        }
      }
      parts[task] = sum;
    });
    Small<N> r, q = Small<N>::identity(scale);
    for (const Small<N>& part : parts) r = r.plus(part, scale * scale);
    do {
      const auto [a, b, c] = factor->step;
      const Small<N> h = Small<N>::identity(a).plus(r, b).plus(r * r, c);
      q = q * h;
      r = h * r * h;
    } while (++factor != plan.end() && !factor->restart);
    for_each_run([&](int64_t, float* line, int64_t count) {
      for (; count > 0; --count, line += along) {
        double result[N] = {};
        RG_UNROLL for (int i = 0; i < N * N; ++i) {
          result[i / N] += q.at[i / N][i % N] * line[i % N * across];
        }
        RG_UNROLL for (int i = 0; i < N; ++i) line[i * across] = float(result[i]);
      }
    });
    scale = 1;
  }
}

inline void thin_polar(Team& team, View<float> x, const Plan& plan, double scale) {
  constexpr decltype(&thin_polar<1>) kBySize[kMaxThin] = {thin_polar<1>, thin_polar<2>,
                                                          thin_polar<3>, thin_polar<4>};
  kBySize[std::min(x.rows, x.cols) - 1](team, x, plan, scale);
}

}  // namespace rg::RG_ISA

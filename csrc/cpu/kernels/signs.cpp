// The EF21 update, and signs at one bit an entry.
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/kernels/sweep.h"

namespace rg::RG_ISA {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words of signs are stored as bytes");

template <class T>
void ef21_matrix(Team& team, Strided estimator, Strided target) {
  const View<T> e{static_cast<T*>(estimator.array.data), estimator.rows, estimator.cols,
                  estimator.stride};
  const auto load_target = [=](int64_t row, int64_t col, int count) RG_LAMBDA {
    return load<T>(target.array, row * target.stride + col, count);
  };
  const double error = sweep<T>(
      team, e.rows, e.cols, [=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
        sum.add_magnitudes(load_target(row, col, count) - load(e.at(row, col), count));
      });
  const T mean_error = T(error / double(e.rows * e.cols));
  sweep<T>(team, e.rows, e.cols, [=](int64_t row, int64_t col, int count, Wide<T>&) RG_LAMBDA {
    T* at = e.at(row, col);
    store(at, ef21(load(at, count), load_target(row, col, count), mean_error), count);
  });
}

// A bit for each lane, set for plus. A zero tosses a coin.
RG_INLINE uint32_t plus_bits(Floats x, uint32_t key, int64_t position) {
  const Words coins = random_bits(key, lane_numbers() + uint32_t(position));
  return top_bits(x == 0 ? coins : Words(x > 0));
}

RG_INLINE uint32_t plus_bits(Doubles x, uint32_t key, int64_t position) {
  Floats signs{};
  for (int lane = 0; lane < kLanesOf<double>; ++lane) signs[lane] = float(sign(x[lane]));
  return plus_bits(signs, key, position);
}

template <class T>
void pack_array(Team& team, const Signs& shared) {
  std::vector<double> sums(ceil_div(shared.size, kSweepTask));
  team.parallel_for(sums.size(), [&](int64_t task) {
    const Signs signs = shared;
    const int64_t last = std::min(signs.size, (task + 1) * kSweepTask);
    Wide<T> sum;
    for (int64_t first = task * kSweepTask; first < last; first += 64) {
      const int64_t size = std::min<int64_t>(64, last - first);
      uint64_t word = 0;
      for_each_vector<T>(0, size, [&](int64_t bit, int count) RG_LAMBDA {
        const Vec<T> x = load<T>(signs.values, first + bit, count);
        sum.add_magnitudes(x);
        word |= uint64_t{plus_bits(x, signs.key, first + bit) & ((1u << count) - 1)} << bit;
      });
      if (size == 64) {
        std::memcpy(signs.bits + first / 8, &word, 8);
      } else {
        std::memcpy(signs.bits + first / 8, &word, ceil_div(size, 8));
      }
    }
    sums[task] = sum.total();
  });
  *static_cast<T*>(shared.scale) = T(std::accumulate(sums.begin(), sums.end(), 0.0) / shared.size);
}

template <class T>
void unpack_array(Team& team, Signs signs) {
  using Flags = Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  Flags lane_bits{};
  for (int lane = 0; lane < kLanesOf<T>; ++lane) lane_bits[lane] = 1u << lane;
  const Vec<T> plus = broadcast(*static_cast<const T*>(signs.scale));
  sweep<T>(team, 1, signs.size, [=](int64_t, int64_t at, int count, Wide<T>&) RG_LAMBDA {
    const uint8_t* bytes = signs.bits + at / 8;
    const uint32_t bits = count > 8 ? bytes[0] | bytes[1] << 8 : bytes[0] >> at % 8;
    store<T>(signs.values, at, (lane_bits & bits) != 0 ? plus : -plus, count);
  });
}

template <class Function>
void for_each_array(const std::vector<Signs>& arrays, int threads, const Function& function) {
  std::vector<Job> jobs;
  for (const Signs& signs : arrays) jobs.push_back(sweep_job(signs.size));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena) {
    with_compute_type(arrays[index].values.dtype,
                      [&](auto zero) { function(team, arrays[index], zero); });
  });
}

}  // namespace

void ef21_update(Kernels::Views estimators, Kernels::Views targets, int threads) {
  std::vector<Job> jobs;
  for (const Strided& matrix : estimators) jobs.push_back(sweep_job(matrix.rows * matrix.cols));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena) {
    with_compute_type(estimators[index].array.dtype, [&](auto zero) {
      ef21_matrix<decltype(zero)>(team, estimators[index], targets[index]);
    });
  });
}

void pack_signs(const std::vector<Signs>& arrays, int threads) {
  for_each_array(arrays, threads, [](Team& team, const Signs& signs, auto zero) {
    pack_array<decltype(zero)>(team, signs);
  });
}

void unpack_signs(const std::vector<Signs>& arrays, int threads) {
  for_each_array(arrays, threads, [](Team& team, const Signs& signs, auto zero) {
    unpack_array<decltype(zero)>(team, signs);
  });
}

}  // namespace rg::RG_ISA

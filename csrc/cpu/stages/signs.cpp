// The EF21 update, signs at one bit an entry, and their tallies.
#include <cmath>

#include "common/tally.h"
#include "cpu/kernels.h"
#include "cpu/simd/sweep.h"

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
        prefetch_ahead(target.array, row * target.stride + col);
        prefetch_ahead(estimator.array, row * estimator.stride + col);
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

// Packs values(at, count, sum) for each vector of an array, and returns the total added to `sum`.
template <class T, class Values>
double pack_values(Team& team, uint8_t* bits, int64_t entries, uint32_t key, const Values& values) {
  std::vector<double> sums(ceil_div(entries, kSweepTask));
  team.parallel_for(sums.size(), [&, bits, key](int64_t task) {
    const Values local = values;  // in registers, where no store can alias it
    const int64_t last = std::min(entries, (task + 1) * kSweepTask);
    Wide<T> sum;
    for (int64_t first = task * kSweepTask; first < last; first += 64) {
      const int64_t size = std::min<int64_t>(64, last - first);
      uint64_t word = 0;
      for_each_vector<T>(0, size, [&](int64_t bit, int count) RG_LAMBDA {
        const Vec<T> x = local(first + bit, count, sum);
        word |= uint64_t{plus_bits(x, key, first + bit) & ((1u << count) - 1)} << bit;
      });
      if (size == 64) {
        std::memcpy(bits + first / 8, &word, 8);
      } else {
        std::memcpy(bits + first / 8, &word, ceil_div(size, 8));
      }
    }
    sums[task] = sum.total();
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <class T>
void pack_array(Team& team, Signs signs) {
  const double total = pack_values<T>(team, signs.bits, signs.size, signs.key,
                                      [=](int64_t at, int count, Wide<T>& sum) RG_LAMBDA {
                                        prefetch_ahead(signs.values, at);
                                        const Vec<T> x = load<T>(signs.values, at, count);
                                        sum.add_magnitudes(x);
                                        return x;
                                      });
  *static_cast<T*>(signs.scale) = T(total / signs.size);
}

// Which of the `count` entries from `at` are plus.
template <class T>
RG_INLINE auto plus_lanes(const uint8_t* bits, int64_t at, int count) {
  Vec<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>> lane_bits{};
  RG_UNROLL for (int lane = 0; lane < kLanesOf<T>; ++lane) lane_bits[lane] = 1u << lane;
  const uint8_t* bytes = bits + at / 8;
  return (lane_bits & uint32_t(count > 8 ? bytes[0] | bytes[1] << 8 : bytes[0] >> at % 8)) != 0;
}

template <class T>
void unpack_array(Team& team, Signs signs) {
  const Vec<T> plus = broadcast(*static_cast<const T*>(signs.scale));
  sweep<T>(team, 1, signs.size, [=](int64_t, int64_t at, int count, Wide<T>&) RG_LAMBDA {
    store<T>(signs.values, at, plus_lanes<T>(signs.bits, at, count) ? plus : -plus, count);
  });
}

// The sum over the voters of each one's weight times its signs.
template <class T>
RG_INLINE Vec<T> weighted_signs(const Tally& tally, const T* weights, int64_t at, int count) {
  Vec<T> total{};
  for (int64_t voter = 0; voter < tally.voters; ++voter) {
    const auto plus = plus_lanes<T>(tally.ballots + voter * tally.stride, at, count);
    total = count_ballot(total, plus, broadcast(weights[voter]));
  }
  return total;
}

void vote_array(Team& team, Tally tally) {
  std::vector<float> weights(tally.voters);
  for (int64_t voter = 0; voter < tally.voters; ++voter) weights[voter] = tally.vote_weight(voter);
  pack_values<float>(team, static_cast<uint8_t*>(tally.result), tally.size, tally.key,
                     [=, weights = weights.data()](int64_t at, int count, Wide<float>&)
                         RG_LAMBDA { return weighted_signs(tally, weights, at, count); });
}

template <class T>
void add_mean(Team& team, Tally tally) {
  std::vector<T> weights(tally.voters);
  for (int64_t voter = 0; voter < tally.voters; ++voter)
    weights[voter] = tally.mean_weight<T>(voter);
  sweep<T>(team, 1, tally.size,
           [=, weights = weights.data()](int64_t, int64_t at, int count, Wide<T>&) RG_LAMBDA {
             T* target = static_cast<T*>(tally.result) + at;
             store(target, load(target, count) + weighted_signs(tally, weights, at, count), count);
           });
}

template <class Function>
void for_each_tally(const std::vector<Tally>& tallies, int threads, const Function& function) {
  std::vector<Job> jobs;
  for (const Tally& tally : tallies) jobs.push_back(sweep_job(tally.size * tally.voters));
  run_jobs(jobs, threads,
           [&](int64_t index, Team& team, Arena) { function(team, tallies[index]); });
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

void vote_signs(const std::vector<Tally>& tallies, int threads) {
  for_each_tally(tallies, threads, vote_array);
}

void add_signs(const std::vector<Tally>& tallies, int threads) {
  for_each_tally(tallies, threads, [](Team& team, const Tally& tally) {
    with_compute_type(tally.scales.dtype,
                      [&](auto zero) { add_mean<decltype(zero)>(team, tally); });
  });
}

}  // namespace rg::RG_ISA

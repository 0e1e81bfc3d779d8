// Several ranks' packed signs of one array, and the arithmetic of one entry's tally.
// V is float or double on a GPU, and a vector of them on a CPU.
#pragma once

#include "common/arithmetic.h"

namespace rg {

struct Tally {
  const uint8_t* ballots;  // a row of signs for each voter
  int64_t voters, stride;  // bytes from one row to the next
  Array scales;            // one for each voter, in float32 or float64
  int64_t scale_stride;
  int64_t size;  // entries
  void* result;  // a vote's packed signs, or the values that the mean is added to
  uint32_t key;  // of the coins that break a vote's ties

  template <class T>
  RG_INLINE T scale(int64_t voter) const {
    return static_cast<const T*>(scales.data)[voter * scale_stride];
  }

  // A voter with nothing to say abstains. The others count alike.
  RG_INLINE float vote_weight(int64_t voter) const {
    return scales.dtype == DType::kFloat64 ? scale<double>(voter) != 0 : scale<float>(voter) != 0;
  }

  template <class T>
  RG_INLINE T mean_weight(int64_t voter) const {
    return scale<T>(voter) / T(voters);
  }
};

// Voters are counted in order, from a total of zero.
template <class V, class Flag>
RG_INLINE V count_ballot(V total, Flag plus, V weight) {
  return total + (plus ? weight : -weight);
}

}  // namespace rg

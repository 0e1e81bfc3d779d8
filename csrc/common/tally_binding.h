// Reads several ranks' packed signs, as `vote_signs` and `add_signs` of a back end take them.
#pragma once

#include "common/binding.h"
#include "common/tally.h"

namespace rg {

// With `keys` the results are a vote's bytes, and without them the values to add to.
inline std::vector<Tally> read_tallies(Tensors ballots, Tensors scales, Tensors results,
                                       Keys keys = {}) {
  std::vector<Tally> tallies;
  for (size_t i = 0; i < ballots.size(); ++i) {
    const Tensor &rows = ballots[i], &weights = scales.at(i), &result = results.at(i);
    tallies.push_back({rows.data<uint8_t>(), rows.shape[0], rows.strides[0], weights.array,
                       weights.strides[0], result.shape[0] * (keys.empty() ? 1 : 8),
                       result.array.data, keys.empty() ? 0 : keys.at(i)});
  }
  return tallies;
}

}  // namespace rg

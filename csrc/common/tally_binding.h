// Reads the tuples that rgkernels/backends/tally_rows.py makes.
#pragma once

#include "common/binding.h"
#include "common/tally.h"

namespace rg {

using TallyRow =
    std::tuple<Address, int64_t, int64_t, Address, int, int64_t, int64_t, Address, uint32_t>;

inline std::vector<Tally> read_tallies(const std::vector<TallyRow>& rows) {
  std::vector<Tally> tallies;
  for (const auto& [ballots, voters, stride, scales, dtype, scale_stride, size, result, key] :
       rows) {
    tallies.push_back({reinterpret_cast<const uint8_t*>(ballots), voters, stride,
                       read_array(scales, dtype), scale_stride, size,
                       reinterpret_cast<void*>(result), key});
  }
  return tallies;
}

}  // namespace rg

// Reads the tuples that rgkernels/backends/trace_log_rows.py and `Rule.packed` make.
#pragma once

#include "common/binding.h"
#include "common/trace_log.h"

namespace rg::trace_log {

using RuleRow = std::tuple<int, bool, double, double, double, double>;
using LayerRow =
    std::tuple<int64_t, int64_t, int64_t, int, Address, Address, Address, Address, uint32_t>;

inline Rule read_rule(const RuleRow& row) {
  const auto& [mode, normalized, gamma, scale, max_ratio, ridge] = row;
  return {Mode(mode), normalized, gamma, scale, max_ratio, ridge};
}

inline std::vector<Layer> read_layers(const std::vector<LayerRow>& rows) {
  std::vector<Layer> layers;
  for (const auto& [height, width, rank, dtype, before, param, normal, record, key] : rows) {
    const int compute = DType(dtype) == DType::kFloat64 ? dtype : int(DType::kFloat32);
    layers.push_back({height, width, rank, read_array(before, dtype), read_array(param, dtype),
                      read_array(normal, compute), reinterpret_cast<Record*>(record), key});
  }
  return layers;
}

}  // namespace rg::trace_log

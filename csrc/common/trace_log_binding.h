// Reads `Layer` and `Correction.packed` of rgkernels/core/correction.py.
#pragma once

#include "common/binding.h"
#include "common/trace_log.h"

namespace rg::trace_log {

using RuleRow = std::tuple<int, bool, double, double, double, double>;

inline Correction read_rule(const RuleRow& row) {
  const auto& [mode, normalized, gamma, scale, max_ratio, ridge] = row;
  return {Mode(mode), normalized, gamma, scale, max_ratio, ridge};
}

inline std::vector<Layer> read_layers(py::handle objects) {
  static const Field before{"before"}, rank{"rank"}, param{"param"}, normal{"normal"},
      record{"record"}, key{"key"};
  std::vector<Layer> layers;
  for (const py::handle layer : objects) {
    const Tensor weight = read_tensor(before(layer));
    const DType dtype = weight.array.dtype;
    layers.push_back({weight.shape[0],
                      weight.shape[1],
                      rank(layer).cast<int64_t>(),
                      weight.array,
                      {param.array(layer).data, dtype},
                      {normal.array(layer).data, compute_dtype(dtype)},
                      static_cast<Record*>(record.array(layer).data),
                      key(layer).cast<uint32_t>()});
  }
  return layers;
}

}  // namespace rg::trace_log

template <>
struct pybind11::detail::type_caster<std::vector<rg::trace_log::Layer>>
    : rg::Caster<std::vector<rg::trace_log::Layer>, rg::trace_log::read_layers> {};

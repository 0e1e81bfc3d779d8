// Reads what rgkernels/core/adamw.py defines.
#pragma once

#include "common/adamw.h"
#include "common/binding.h"

namespace rg::adamw {

using SettingsRow = std::tuple<double, double, double, double, double, bool, uint64_t>;

inline Settings read_settings(const SettingsRow& row) {
  return std::apply([](auto... fields) { return Settings{fields...}; }, row);
}

inline std::vector<Slot> read_slots(py::handle objects) {
  static const Field size{"size"}, param{"param"}, grad{"grad"}, mean{"mean"}, square{"square"},
      peak{"peak"}, step{"step"}, index{"index"}, origin{"origin"};
  std::vector<Slot> slots;
  for (const py::handle slot : objects) {
    const auto floats = [&](const Field& field) { return read_tensor(field(slot)).data<float>(); };
    slots.push_back({size(slot).cast<int64_t>(), param.array(slot), grad.array(slot), floats(mean),
                     floats(square), floats(peak), floats(step), index(slot).cast<uint32_t>(),
                     origin(slot).cast<int64_t>()});
  }
  return slots;
}

}  // namespace rg::adamw

template <>
struct pybind11::detail::type_caster<std::vector<rg::adamw::Slot>>
    : rg::Caster<std::vector<rg::adamw::Slot>, rg::adamw::read_slots> {};

// Reads what rgkernels/core/operands.py defines, and lists of tensors. Python has checked every
// tensor.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <tuple>
#include <vector>

#include "common/operands.h"
#include "common/tensor_binding.h"

namespace rg {

using Address = uintptr_t;
using Tensors = const std::vector<Tensor>&;
using Keys = const std::vector<uint32_t>&;
using SettingsRow = std::tuple<std::tuple<int, bool, int, bool>, double, double, double, bool, bool,
                               bool, uint64_t, double, bool, bool>;

inline DType compute_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

inline Settings read_settings(const SettingsRow& row) {
  const auto& [stages, lr, decay, momentum, nesterov, coupled, cautious, seed, beta2, renormalize,
               moves] = row;
  const auto& [before, polar, after, downlink] = stages;
  const Method method{Stage(before), polar, Stage(after), downlink};
  return {method,   lr,   decay, momentum,    nesterov, coupled,
          cautious, seed, beta2, renormalize, moves};
}

// A view of `Layout.packed` in rgkernels/core/layout.py.
class Layout {
 public:
  struct Head {
    int64_t batch, rows, cols, transposed;
  };
  struct Part {
    int64_t fan_out;
    double scale;
  };

  explicit Layout(py::bytes packed) : packed_(std::move(packed)), bytes_(packed_) {}

  Head head() const { return read<Head>(0); }
  size_t parts() const { return (bytes_.size() - sizeof(Head)) / sizeof(Part); }
  Part part(size_t number) const { return read<Part>(sizeof(Head) + number * sizeof(Part)); }

 private:
  template <class T>
  T read(size_t at) const {
    T value;
    std::memcpy(&value, bytes_.data() + at, sizeof value);
    return value;
  }

  py::bytes packed_;
  std::string_view bytes_;
};

// Adds each independent matrix of `whole`, which so far has only its arrays and its keys.
inline void add_matrices(std::vector<Matrix>& matrices, const Matrix& whole, const Layout& layout) {
  const auto [batch, rows, cols, transposed] = layout.head();
  int64_t neuron = 0;
  for (int64_t member = 0; member < batch; ++member) {
    int64_t first = member * rows * cols;
    for (size_t part = 0; part < layout.parts(); ++part) {
      const auto [fan_out, scale] = layout.part(part);
      const int64_t height = transposed ? rows : fan_out, width = transposed ? fan_out : cols;
      matrices.push_back({height, width, cols, transposed != 0, scale, whole.param + first,
                          whole.grad + first, whole.momentum + first, whole.estimator + first,
                          whole.residual + first, whole.direction + first,
                          whole.second_moment + neuron, whole.index, whole.step,
                          whole.position + first});
      first += transposed ? fan_out : fan_out * cols;
      neuron += std::max(height, width);
    }
  }
}

// Every independent matrix of every `Slot`.
inline std::vector<Matrix> read_slots(py::handle slots) {
  static const Field layout{"layout"}, packed{"packed"}, index{"index"}, origin{"origin"},
      param{"param"}, grad{"grad"}, momentum{"momentum"}, estimator{"estimator"},
      residual{"residual"}, direction{"direction"}, second_moment{"second_moment"}, step{"step"};
  std::vector<Matrix> matrices;
  matrices.reserve(py::len(slots));
  for (const py::handle slot : slots) {
    Matrix whole;
    whole.param = param.array(slot);
    whole.grad = grad.array(slot);
    whole.momentum = momentum.array(slot);
    const DType compute = compute_dtype(whole.param.dtype);
    whole.estimator = {estimator.array(slot).data, compute};
    whole.residual = {residual.array(slot).data, compute};
    whole.direction = {direction.array(slot).data, compute};
    whole.second_moment = {second_moment.array(slot).data, compute};
    whole.index = index(slot).cast<uint32_t>();
    whole.step = static_cast<const int64_t*>(step.array(slot).data);
    whole.position = origin(slot).cast<int64_t>();
    add_matrices(matrices, whole, Layout(packed(layout(slot))));
  }
  return matrices;
}

// Every matrix of every stack.
inline std::vector<Strided> read_stacks(Tensors stacks) {
  std::vector<Strided> matrices;
  for (const auto& [array, shape, strides] : stacks) {
    for (int64_t member = 0; member < shape[0]; ++member) {
      matrices.push_back({array + member * strides[0], shape[1], shape[2], strides[1]});
    }
  }
  return matrices;
}

// Only packing has `keys`.
inline std::vector<Signs> read_signs(Tensors values, Tensors bits, Tensors scales, Keys keys = {}) {
  std::vector<Signs> signs;
  for (size_t i = 0; i < values.size(); ++i) {
    signs.push_back({values[i].array, values[i].shape[0], bits.at(i).data<uint8_t>(),
                     scales.at(i).array.data, keys.empty() ? 0 : keys.at(i)});
  }
  return signs;
}

}  // namespace rg

template <>
struct pybind11::detail::type_caster<std::vector<rg::Matrix>>
    : rg::Caster<std::vector<rg::Matrix>, rg::read_slots> {};

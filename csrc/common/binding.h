// Reads the tuples that rgkernels/backends/native.py makes. Python has checked every tensor.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>
#include <string_view>
#include <tuple>
#include <vector>

#include "common/operands.h"

namespace rg {

using Address = uintptr_t;
using SettingsRow = std::tuple<std::tuple<int, bool, int, bool>, double, double, double, bool, bool,
                               bool, uint64_t, double, bool>;
using SlotRow = std::tuple<std::string_view, uint32_t, int64_t, Address, int, Address, int, Address,
                           int, Address, Address, Address, Address, Address>;
using StackRow = std::tuple<Address, int, int64_t, int64_t, int64_t, int64_t, int64_t>;
using SignsRow = std::tuple<Address, int, int64_t, Address, Address, uint32_t>;

inline Array read_array(Address address, int dtype) {
  return {reinterpret_cast<void*>(address), DType(dtype)};
}

inline Settings read_settings(const SettingsRow& row) {
  const auto& [stages, lr, decay, momentum, nesterov, coupled, cautious, seed, beta2, renormalize] =
      row;
  const auto& [before, polar, after, downlink] = stages;
  const Method method{Stage(before), polar, Stage(after), downlink};
  return {method, lr, decay, momentum, nesterov, coupled, cautious, seed, beta2, renormalize};
}

struct Layout {
  struct Part {
    int64_t fan_out;
    double scale;
  };
  int64_t batch, rows, cols, transposed;
  std::vector<Part> parts;
};

inline Layout read_layout(std::string_view bytes) {
  int64_t head[4];
  std::memcpy(head, bytes.data(), sizeof head);
  std::vector<Layout::Part> parts((bytes.size() - sizeof head) / sizeof(Layout::Part));
  std::memcpy(parts.data(), bytes.data() + sizeof head, bytes.size() - sizeof head);
  return {head[0], head[1], head[2], head[3], std::move(parts)};
}

// Every independent matrix of every slot.
inline std::vector<Matrix> read_matrices(const std::vector<SlotRow>& slots) {
  std::vector<Matrix> matrices;
  matrices.reserve(slots.size());
  for (const auto& [packed, index, origin, param, param_dtype, grad, grad_dtype, momentum,
                    momentum_dtype, estimator, residual, direction, second_moment, step] : slots) {
    const Layout layout = read_layout(packed);
    const int compute = DType(param_dtype) == DType::kFloat64 ? param_dtype : int(DType::kFloat32);
    int64_t neuron = 0;
    for (int64_t member = 0; member < layout.batch; ++member) {
      int64_t first = member * layout.rows * layout.cols;
      for (const auto [fan_out, scale] : layout.parts) {
        const int64_t rows = layout.transposed ? layout.rows : fan_out;
        const int64_t cols = layout.transposed ? fan_out : layout.cols;
        matrices.push_back(
            {rows, cols, layout.cols, layout.transposed != 0, scale,
             read_array(param, param_dtype) + first, read_array(grad, grad_dtype) + first,
             read_array(momentum, momentum_dtype) + first, read_array(estimator, compute) + first,
             read_array(residual, compute) + first, read_array(direction, compute) + first,
             read_array(second_moment, compute) + neuron, index,
             reinterpret_cast<const int64_t*>(step), origin + first});
        first += layout.transposed ? fan_out : fan_out * layout.cols;
        neuron += std::max(rows, cols);
      }
    }
  }
  return matrices;
}

// Every matrix of every stack.
inline std::vector<Strided> read_stacks(const std::vector<StackRow>& stacks) {
  std::vector<Strided> matrices;
  for (const auto& [address, dtype, batch, rows, cols, batch_stride, row_stride] : stacks) {
    for (int64_t member = 0; member < batch; ++member) {
      matrices.push_back(
          {read_array(address, dtype) + member * batch_stride, rows, cols, row_stride});
    }
  }
  return matrices;
}

inline std::vector<Signs> read_signs(const std::vector<SignsRow>& rows) {
  std::vector<Signs> signs;
  for (const auto& [values, dtype, size, bits, scale, key] : rows) {
    signs.push_back({read_array(values, dtype), size, reinterpret_cast<uint8_t*>(bits),
                     reinterpret_cast<void*>(scale), key});
  }
  return signs;
}

}  // namespace rg

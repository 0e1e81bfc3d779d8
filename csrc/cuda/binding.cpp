// rgkernels._cuda. It includes no torch header, so one build serves every version of torch.
#include "common/binding.h"

#include <pybind11/functional.h>

#include "common/adamw_binding.h"
#include "common/tally_binding.h"
#include "common/trace_log_binding.h"
#include "cuda/kernels.h"

using namespace rg;
using gpu::Queue;

using Slots = gpu::Matrices;
// Polar's workspace: the addresses of its entries and of what they owe; for each matrix, its
// offset, stride and number as int64; and the fields of a `Writing`, of which a `Reading` has the
// first.
using Places = std::tuple<Address, Address, std::string_view, double, double, double>;

static gpu::Writing read_writing(const std::optional<Places>& places) {
  if (!places) return {};
  return {std::get<3>(*places), std::get<4>(*places), std::get<5>(*places)};
}

template <class Shaped>
static std::vector<gpu::Iterate> read_places(const Places& places,
                                             const std::vector<Shaped>& matrices) {
  const Array entries{reinterpret_cast<void*>(std::get<0>(places)), DType::kFloat16};
  float* owed = reinterpret_cast<float*>(std::get<1>(places));
  const std::string_view bytes = std::get<2>(places);
  struct {
    int64_t offset, stride, number;
  } place;
  if (bytes.size() != matrices.size() * sizeof place) {
    throw std::invalid_argument("the workspace was planned for other matrices");
  }
  std::vector<gpu::Iterate> iterates;
  for (const Shaped& matrix : matrices) {
    std::memcpy(&place, bytes.data() + iterates.size() * sizeof place, sizeof place);
    const Strided view{entries + place.offset, matrix.rows, matrix.cols, place.stride};
    iterates.push_back({view, owed + place.number});
  }
  return iterates;
}

// Each matrix's direction: in the workspace if there is one, and else its slot's own.
static std::vector<gpu::Iterate> read_directions(const std::optional<Places>& places,
                                                 gpu::Matrices matrices) {
  if (places) return read_places(*places, matrices);
  std::vector<gpu::Iterate> iterates;
  for (const Matrix& matrix : matrices) {
    iterates.push_back({{matrix.direction, matrix.rows, matrix.cols, matrix.stride}, nullptr});
  }
  return iterates;
}

PYBIND11_MODULE(_cuda, module) {
  dlpack::connect();

  py::class_<Queue> queue(module, "Queue", py::module_local());
  queue.def(py::init<int, uintptr_t, decltype(Queue::allocate)>());
  const auto def = [&](const char* name, auto kernel) {
    queue.def(name, kernel, py::call_guard<py::gil_scoped_release>());
  };

  def("prepare", [](const Queue& queue, Slots slots, const SettingsRow& settings,
                    const std::optional<Places>& places) {
    gpu::prepare(queue, slots, read_directions(places, slots), read_settings(settings),
                 read_writing(places));
  });
  def("apply", [](const Queue& queue, Slots slots, const SettingsRow& settings, const Tensor& lr,
                  const std::optional<Places>& places) {
    gpu::apply(queue, slots, read_directions(places, slots), read_settings(settings), lr.array,
               {read_writing(places).gain});
  });
  def("sign_step",
      [](const Queue& queue, Slots slots, const SettingsRow& settings, const Tensor& lr) {
        gpu::sign_step(queue, slots, read_settings(settings), lr.array);
      });
  def("narrow", [](const Queue& queue, Tensors stacks, const Places& places) {
    const std::vector<Strided> sources = read_stacks(stacks);
    gpu::narrow(queue, sources, read_places(places, sources), read_writing(places));
  });
  def("widen", [](const Queue& queue, Tensors stacks, const Places& places) {
    const std::vector<Strided> targets = read_stacks(stacks);
    gpu::widen(queue, read_places(places, targets), targets, {read_writing(places).gain});
  });
  def("adamw_step", [](const Queue& queue, const std::vector<adamw::Slot>& slots,
                       const adamw::SettingsRow& settings, const Tensor& lr) {
    gpu::adamw_step(queue, slots, adamw::read_settings(settings), lr.array);
  });
  def("ef21_update", [](const Queue& queue, Tensors estimators, Tensors targets) {
    gpu::ef21_update(queue, read_stacks(estimators), read_stacks(targets));
  });
  def("pack_signs", [](const Queue& queue, Tensors from, Tensors bits, Tensors scales, Keys keys) {
    gpu::pack_signs(queue, read_signs(from, bits, scales, keys));
  });
  def("unpack_signs", [](const Queue& queue, Tensors bits, Tensors scales, Tensors to) {
    gpu::unpack_signs(queue, read_signs(to, bits, scales));
  });
  def("vote_signs",
      [](const Queue& queue, Tensors ballots, Tensors scales, Tensors bits, Keys keys) {
        gpu::vote_signs(queue, read_tallies(ballots, scales, bits, keys));
      });
  def("add_signs", [](const Queue& queue, Tensors ballots, Tensors scales, Tensors to) {
    gpu::add_signs(queue, read_tallies(ballots, scales, to));
  });
  def("trace_log_project", [](const Queue& queue, const std::vector<trace_log::Layer>& layers,
                              const trace_log::RuleRow& rule) {
    gpu::trace_log_project(queue, layers, trace_log::read_rule(rule));
  });
}

// rgkernels._cuda. It includes no torch header, so one build serves every version of torch.
#include "common/binding.h"

#include <pybind11/functional.h>

#include "common/tally_binding.h"
#include "common/trace_log_binding.h"
#include "cuda/kernels.h"

namespace py = pybind11;
using namespace rg;
using gpu::Queue;

using Slots = const std::vector<SlotRow>&;
using Stacks = const std::vector<StackRow>&;
using SignRows = const std::vector<SignsRow>&;
using Tallies = const std::vector<TallyRow>&;
using ArrayRow = std::tuple<Address, int>;
// Polar's workspace: the addresses of its entries and its levels; for each matrix, its offset,
// stride and number as int64; and the two fields of a `Writing` or a `Reading`.
using Places = std::tuple<Address, Address, std::string_view, double, double>;

template <class Scaling>
static Scaling read_scaling(const std::optional<Places>& places) {
  return places ? Scaling{std::get<3>(*places), std::get<4>(*places)} : Scaling{};
}

template <class Shaped>
static std::vector<gpu::Iterate> read_places(const Places& places,
                                             const std::vector<Shaped>& matrices) {
  const Array entries = read_array(std::get<0>(places), int(DType::kFloat16));
  float* levels = reinterpret_cast<float*>(std::get<1>(places));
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
    iterates.push_back({view, levels + place.number});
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
  py::class_<Queue> queue(module, "Queue", py::module_local());
  queue.def(py::init<int, uintptr_t, decltype(Queue::allocate)>());
  const auto def = [&](const char* name, auto kernel) {
    queue.def(name, kernel, py::call_guard<py::gil_scoped_release>());
  };

  def("prepare", [](const Queue& queue, Slots slots, const SettingsRow& settings,
                    const std::optional<Places>& places) {
    const std::vector<Matrix> matrices = read_matrices(slots);
    gpu::prepare(queue, matrices, read_directions(places, matrices), read_settings(settings),
                 read_scaling<gpu::Writing>(places));
  });
  def("apply", [](const Queue& queue, Slots slots, const SettingsRow& settings, const ArrayRow& lr,
                  const std::optional<Places>& places) {
    const std::vector<Matrix> matrices = read_matrices(slots);
    gpu::apply(queue, matrices, read_directions(places, matrices), read_settings(settings),
               std::apply(read_array, lr), read_scaling<gpu::Reading>(places));
  });
  def("sign_step",
      [](const Queue& queue, Slots slots, const SettingsRow& settings, const ArrayRow& lr) {
        gpu::sign_step(queue, read_matrices(slots), read_settings(settings),
                       std::apply(read_array, lr));
      });
  def("narrow", [](const Queue& queue, Stacks stacks, const Places& places) {
    const std::vector<Strided> sources = read_stacks(stacks);
    gpu::narrow(queue, sources, read_places(places, sources), read_scaling<gpu::Writing>(places));
  });
  def("widen", [](const Queue& queue, Stacks stacks, const Places& places) {
    const std::vector<Strided> targets = read_stacks(stacks);
    gpu::widen(queue, read_places(places, targets), targets, read_scaling<gpu::Reading>(places));
  });
  def("ef21_update", [](const Queue& queue, Stacks estimators, Stacks targets) {
    gpu::ef21_update(queue, read_stacks(estimators), read_stacks(targets));
  });
  def("pack_signs",
      [](const Queue& queue, SignRows signs) { gpu::pack_signs(queue, read_signs(signs)); });
  def("unpack_signs",
      [](const Queue& queue, SignRows signs) { gpu::unpack_signs(queue, read_signs(signs)); });
  def("vote_signs",
      [](const Queue& queue, Tallies rows) { gpu::vote_signs(queue, read_tallies(rows)); });
  def("add_signs",
      [](const Queue& queue, Tallies rows) { gpu::add_signs(queue, read_tallies(rows)); });
  def("trace_log_project", [](const Queue& queue, const std::vector<trace_log::LayerRow>& layers,
                              const trace_log::RuleRow& rule) {
    gpu::trace_log_project(queue, trace_log::read_layers(layers), trace_log::read_rule(rule));
  });
}

// rgkernels._cpu. It includes no torch header, so one build serves every version of torch.
#include "common/binding.h"

#include "common/adamw_binding.h"
#include "common/signature_binding.h"
#include "common/tally_binding.h"
#include "common/trace_log_binding.h"
#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

using namespace rg;

using Slots = Kernels::Matrices;
using Layers = Kernels::Layers;
using IterationRow = std::tuple<std::array<std::string_view, kPlanKinds>, double, double>;

static Plan read_plan(std::string_view bytes) {
  Plan plan(bytes.size() / sizeof(Factor));
  bytes.copy(reinterpret_cast<char*>(plan.data()), bytes.size());
  return plan;
}

static Iteration read_iteration(const IterationRow& row) {
  const auto& [plans, margin, eps] = row;
  Iteration iteration{{}, margin, eps};
  std::transform(plans.begin(), plans.end(), iteration.plans.begin(), read_plan);
  return iteration;
}

PYBIND11_MODULE(_cpu, module) {
  dlpack::connect();
  signatures::define(module);

  const py::call_guard<py::gil_scoped_release> unlocked;
  using Isa = const InstructionSet&;

  py::class_<InstructionSet> kernels(module, "Kernels", py::module_local());
  const auto def = [&](const char* name, auto kernel) { kernels.def(name, kernel, unlocked); };
  kernels.def_readonly("name", &InstructionSet::name);
  kernels.def_readonly("supported", &InstructionSet::supported);
  def("prepare", [](Isa isa, Slots slots, const SettingsRow& settings, int threads) {
    isa.kernels->prepare(slots, read_settings(settings), threads);
  });
  def("polar", [](Isa isa, Tensors from, Tensors to, const IterationRow& iteration, int threads) {
    isa.kernels->polar(read_stacks(from), read_stacks(to), read_iteration(iteration), threads);
  });
  def("apply", [](Isa isa, Slots slots, const SettingsRow& settings, int threads) {
    isa.kernels->apply(slots, read_settings(settings), threads);
  });
  def("step", [](Isa isa, Slots slots, const SettingsRow& settings, const IterationRow& iteration,
                 int threads) {
    isa.kernels->step(slots, read_settings(settings), read_iteration(iteration), threads);
  });
  def("adamw_step",
      [](Isa isa, const std::vector<adamw::Slot>& slots, const adamw::SettingsRow& settings,
         int threads) { isa.kernels->adamw_step(slots, adamw::read_settings(settings), threads); });
  def("ef21_update", [](Isa isa, Tensors estimators, Tensors targets, int threads) {
    isa.kernels->ef21_update(read_stacks(estimators), read_stacks(targets), threads);
  });
  def("pack_signs",
      [](Isa isa, Tensors from, Tensors bits, Tensors scales, Keys keys, int threads) {
        isa.kernels->pack_signs(read_signs(from, bits, scales, keys), threads);
      });
  def("unpack_signs", [](Isa isa, Tensors bits, Tensors scales, Tensors to, int threads) {
    isa.kernels->unpack_signs(read_signs(to, bits, scales), threads);
  });
  def("vote_signs",
      [](Isa isa, Tensors ballots, Tensors scales, Tensors bits, Keys keys, int threads) {
        isa.kernels->vote_signs(read_tallies(ballots, scales, bits, keys), threads);
      });
  def("add_signs", [](Isa isa, Tensors ballots, Tensors scales, Tensors to, int threads) {
    isa.kernels->add_signs(read_tallies(ballots, scales, to), threads);
  });
  def("trace_log_run", [](Isa isa, Layers layers, const trace_log::RuleRow& rule,
                          std::array<Address, 2> routines, int threads) {
    const Lapack lapack{reinterpret_cast<Stedc<float>>(routines[0]),
                        reinterpret_cast<Stedc<double>>(routines[1])};
    return isa.kernels->trace_log_run(layers, trace_log::read_rule(rule), lapack, threads);
  });
  def("trace_log_project", [](Isa isa, Layers layers, const trace_log::RuleRow& rule, int threads) {
    isa.kernels->trace_log_project(layers, trace_log::read_rule(rule), threads);
  });

  module.def("plan_kind", [](int64_t rows, int64_t cols) { return int(plan_kind(rows, cols)); });
  module.def("instruction_sets", instruction_sets);
  module.attr("compiler") = __VERSION__;
  module.attr("threading") = kThreading;
  module.attr("workspace_per_thread") = kWorkspacePerThread;
}

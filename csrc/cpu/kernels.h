// The CPU kernels. Their sources are compiled once for each instruction set, into the namespace
// rg::RG_ISA, and `table.cpp` lists them.
#pragma once

#include <array>
#include <string>
#include <tuple>
#include <vector>

#include "common/adamw.h"
#include "common/operands.h"
#include "common/tally.h"
#include "common/trace_log.h"
#include "cpu/plans.h"

namespace rg {

// LAPACK's divide-and-conquer solver of tridiagonal eigenproblems. Python finds it at run time.
template <class T>
using Stedc = void (*)(char*, int*, T*, T*, T*, int*, T*, int*, int*, int*, int*);
using Lapack = std::tuple<Stedc<float>, Stedc<double>>;

struct Kernels {
  using Matrices = const std::vector<Matrix>&;
  using Views = const std::vector<Strided>&;
  using Layers = const std::vector<trace_log::Layer>&;

  void (*prepare)(Matrices, const Settings&, int threads);
  void (*polar)(Views sources, Views targets, const Iteration&, int threads);
  void (*apply)(Matrices, const Settings&, int threads);
  void (*step)(Matrices, const Settings&, const Iteration&, int threads);
  void (*adamw_step)(const std::vector<adamw::Slot>&, const adamw::Settings&, int threads);
  void (*ef21_update)(Views estimators, Views targets, int threads);
  void (*pack_signs)(const std::vector<Signs>&, int threads);
  void (*unpack_signs)(const std::vector<Signs>&, int threads);
  void (*vote_signs)(const std::vector<Tally>&, int threads);
  void (*add_signs)(const std::vector<Tally>&, int threads);
  // Projects each layer that has a `param`, and writes the normal of any other. 0 if it declined.
  std::vector<int> (*trace_log_run)(Layers, const trace_log::Correction&, const Lapack&,
                                    int threads);
  void (*trace_log_project)(Layers, const trace_log::Correction&, int threads);
};

struct InstructionSet {
  std::string name;
  const Kernels* kernels;
  bool supported;  // by this processor
};

// Every instruction set that was built, fastest first.
const std::vector<InstructionSet>& instruction_sets();

#ifdef RG_ISA
namespace RG_ISA {
void prepare(Kernels::Matrices, const Settings&, int threads);
void polar(Kernels::Views sources, Kernels::Views targets, const Iteration&, int threads);
void apply(Kernels::Matrices, const Settings&, int threads);
void step(Kernels::Matrices, const Settings&, const Iteration&, int threads);
void adamw_step(const std::vector<adamw::Slot>&, const adamw::Settings&, int threads);
void ef21_update(Kernels::Views estimators, Kernels::Views targets, int threads);
void pack_signs(const std::vector<Signs>&, int threads);
void unpack_signs(const std::vector<Signs>&, int threads);
void vote_signs(const std::vector<Tally>&, int threads);
void add_signs(const std::vector<Tally>&, int threads);
std::vector<int> trace_log_run(Kernels::Layers, const trace_log::Correction&, const Lapack&,
                               int threads);
void trace_log_project(Kernels::Layers, const trace_log::Correction&, int threads);
}  // namespace RG_ISA
#endif

}  // namespace rg

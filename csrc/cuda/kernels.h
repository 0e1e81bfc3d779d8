// The CUDA kernels. Each call enqueues a few launches for its whole list, and waits for nothing.
#pragma once

#include <functional>
#include <vector>

#include "common/adamw.h"
#include "common/operands.h"
#include "common/tally.h"
#include "common/trace_log.h"

namespace rg::gpu {

// Where a call runs.
struct Queue {
  int device;
  uintptr_t stream;
  // Returns the address of `count` doubles from torch's allocator, which serves graph captures too.
  std::function<uintptr_t(int64_t count)> allocate;
};

// Where a matrix waits for polar, or after it. Without `owed` it is stored as it is.
//
// With that it is in polar's float16 workspace, as rgkernels/backends/float16.py describes. Where
// level = min(1, |Y| / eps), it is written as gain max(level, floor) Y / |Y|, and owes the rest of
// its level; read, it is multiplied by the gain and by what it owes.
struct Iterate {
  Strided matrix;
  float* owed;
};

struct Writing {
  double gain, eps, floor;
};

struct Reading {
  double gain;
};

using Matrices = const std::vector<Matrix>&;
using Views = const std::vector<Strided>&;
using Iterates = const std::vector<Iterate>&;

// Where `lr` is not null, it replaces `settings.lr`.
void prepare(const Queue&, Matrices, Iterates directions, const Settings&, Writing);
void apply(const Queue&, Matrices, Iterates directions, const Settings&, Array lr, Reading);
// SignSGD's whole step, in one pass.
void sign_step(const Queue&, Matrices, const Settings&, Array lr);
// Into and out of the workspace, for any dtype but float64.
void narrow(const Queue&, Views sources, Iterates targets, Writing);
void widen(const Queue&, Iterates sources, Views targets, Reading);
void adamw_step(const Queue&, const std::vector<adamw::Slot>&, const adamw::Settings&, Array lr);
void ef21_update(const Queue&, Views estimators, Views targets);
void pack_signs(const Queue&, const std::vector<Signs>&);
void unpack_signs(const Queue&, const std::vector<Signs>&);
void vote_signs(const Queue&, const std::vector<Tally>&);
void add_signs(const Queue&, const std::vector<Tally>&);
void trace_log_project(const Queue&, const std::vector<trace_log::Layer>&,
                       const trace_log::Correction&);

}  // namespace rg::gpu

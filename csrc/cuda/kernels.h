// The CUDA kernels. Each call enqueues a few launches for its whole list, and waits for nothing.
#pragma once

#include <functional>
#include <vector>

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

// Where a matrix waits for polar, or after it. Without a `level` it is stored as it is.
//
// With one it is in polar's float16 workspace, which holds a large or a tiny Y equally well:
// written, it is gain Y / |Y|, and its level is min(1, |Y| / eps); read, it is multiplied by
// gain min(1, growth level).
struct Iterate {
  Strided matrix;
  float* level;
};

struct Writing {
  double gain, eps;
};

struct Reading {
  double gain, growth;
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
void ef21_update(const Queue&, Views estimators, Views targets);
void pack_signs(const Queue&, const std::vector<Signs>&);
void unpack_signs(const Queue&, const std::vector<Signs>&);
void vote_signs(const Queue&, const std::vector<Tally>&);
void add_signs(const Queue&, const std::vector<Tally>&);
void trace_log_project(const Queue&, const std::vector<trace_log::Layer>&,
                       const trace_log::Correction&);

}  // namespace rg::gpu

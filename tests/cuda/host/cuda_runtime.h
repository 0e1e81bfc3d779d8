// As much of CUDA as csrc/cuda uses, on the host, so that tests run the real kernels with no GPU.
//
// Each thread of a block is a fiber. A warp runs alone until it reaches a barrier, and the order of
// warps changes from block to block, so a missing barrier gives a wrong answer. Threads that do not
// meet at the same kind of stop, which could hang a GPU, fail the launch.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
inline dim3 threadIdx, blockIdx;

using cudaStream_t = void*;
using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

// For tests to read.
extern "C" {
__attribute__((used, visibility("default"))) inline int64_t launches;
__attribute__((used, visibility("default"))) inline cudaStream_t last_stream;
}

namespace host {

constexpr unsigned kWarp = 32, kMaxThreads = 1024, kStack = 1 << 16;
enum class Stop { kShuffle, kBarrier, kEnd };

struct Fiber {
  std::unique_ptr<char[]> stack;
  jmp_buf resume;
  Stop stop;
  double offered, shuffled;
};

inline Fiber fibers[kMaxThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;

inline void stop_at(Stop stop) {
  fibers[threadIdx.x].stop = stop;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void run_kernels() {
  for (;;) {
    kernel();
    stop_at(Stop::kEnd);
  }
}

// Only a fiber's start needs a context: jumps switch without a system call.
__attribute__((noinline)) inline void run_thread(unsigned thread) {
  threadIdx.x = thread;
  Fiber& fiber = fibers[thread];
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.resume, 1);
  fiber.stack.reset(new char[kStack]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, kStack};
  makecontext(&context, run_kernels, 0);
  setcontext(&context);
}

inline bool stopped_together(unsigned first, unsigned count) {
  const auto with_first = [&](const Fiber& fiber) { return fiber.stop == fibers[first].stop; };
  return std::all_of(fibers + first, fibers + first + count, with_first);
}

inline bool run_warp(unsigned first) {
  do {
    for (unsigned i = first; i < first + kWarp; ++i) run_thread(i);
    for (unsigned i = first; i < first + kWarp; ++i) fibers[i].shuffled = fibers[i].offered;
    if (!stopped_together(first, kWarp)) return false;
  } while (fibers[first].stop == Stop::kShuffle);
  return true;
}

inline bool run_block(unsigned threads, bool backward) {
  do {
    for (unsigned first = 0; first < threads; first += kWarp) {
      if (!run_warp(backward ? threads - kWarp - first : first)) return false;
    }
    if (!stopped_together(0, threads)) return false;
  } while (fibers[0].stop == Stop::kBarrier);
  return true;
}

}  // namespace host

inline void __syncthreads() { host::stop_at(host::Stop::kBarrier); }

inline double __shfl_xor_sync(unsigned, double value, int distance) {
  host::fibers[threadIdx.x].offered = value;
  host::stop_at(host::Stop::kShuffle);
  return host::fibers[threadIdx.x ^ distance].shuffled;
}

template <class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments...),
                               const Arguments&... arguments) {
  if (config->gridDim.x == 0) return "invalid configuration argument";
  ++launches;
  last_stream = config->stream;
  host::kernel = [&] { kernel(arguments...); };
  for (unsigned block = config->gridDim.x; block-- > 0;) {
    blockIdx.x = block;
    if (!host::run_block(config->blockDim.x, (block + launches) % 2)) {
      for (host::Fiber& fiber : host::fibers) fiber.stack.reset();
      return "the threads of a block diverged at a barrier or a shuffle";
    }
  }
  return cudaSuccess;
}

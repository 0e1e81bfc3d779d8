// Passes over every entry of a matrix, an octet to a thread.
#pragma once

#include <cmath>

#include "cuda/octets.cuh"

namespace rg::gpu {

// Octets that a thread takes before another block is added. They pay for its sums.
constexpr int kOctetsPerThread = 2;

RG_INLINE int sweep_blocks(int64_t rows, int64_t cols) {
  const int64_t blocks = ceil_div(rows * ceil_div(cols, kOctet), kThreads * kOctetsPerThread);
  return int(blocks < kMaxBlocks ? blocks : kMaxBlocks);
}

// The base of a pass that calls `sweep` on an item's `shape()`.
struct Sweep {
  template <class Item>
  static int blocks(const Item& item) {
    return sweep_blocks(item.shape().rows, item.shape().cols);
  }
};

struct Shape {
  int64_t rows, cols;

  RG_DEVICE double size() const { return double(rows * cols); }
};

// Calls visit(span) for this thread's share of a matrix.
template <class Visit>
RG_DEVICE void sweep(Shape shape, Block block, const Visit& visit) {
  // An item has few threads, so 32 bits divide them among rows: any longer row holds them all.
  const int64_t octets = ceil_div(shape.cols, kOctet);
  const uint32_t threads = block.count * kThreads, thread = block.index * kThreads + threadIdx.x;
  const uint32_t width = octets > threads ? threads + 1 : uint32_t(octets);
  const uint32_t down = threads / width, across = threads % width;
  for (int64_t row = thread / width, octet = thread % width; row < shape.rows;) {
    visit(span_at(row, octet * kOctet, shape.cols));
    row += down;
    octet += across;
    if (octet >= octets) {
      octet -= octets;
      ++row;
    }
  }
}

// Moves the estimator toward `target` and returns it.
template <class T>
RG_DEVICE Octet<T> estimate(const Strided& estimator, Span span, Octet<T> target, T mean_error) {
  Octet<T> octet = load<T>(estimator, span);
  RG_EACH_LANE(i) octet[i] = ef21(octet[i], target[i], mean_error);
  store(estimator, span, octet);
  return octet;
}

}  // namespace rg::gpu

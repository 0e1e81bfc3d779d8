// One launch for a list of items, each of which gets its own run of blocks.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

#define RG_DEVICE __device__ __forceinline__

namespace rg::gpu {

constexpr int kWarp = 32, kThreads = 256, kWarps = kThreads / kWarp;
// Enough blocks to fill a GPU with one item, and few enough that each can add up all their sums.
constexpr int64_t kMaxBlocks = 1024;

RG_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Block `index` of the `count` that share an item.
struct Block {
  int index, count;
};

// The items travel as the kernel's argument: that needs no copy from the host, and a CUDA graph
// keeps it. Arguments beyond 4 KB need CUDA 12.1.
template <class Item>
struct Table {
  static constexpr int kCapacity = 16384 / (sizeof(Item) + sizeof(int));
  int count;
  int first_block[kCapacity + 1];
  Item items[kCapacity];
};

template <class Item, class Pass>
__global__ void __launch_bounds__(kThreads)
    run(const __grid_constant__ Table<Item> table, const __grid_constant__ Pass pass) {
  const int block = int(blockIdx.x);
  int low = 0, high = table.count;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (table.first_block[middle] <= block) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const int first = table.first_block[low];
  pass(table.items[low], Block{block - first, table.first_block[low + 1] - first});
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
  }
}

// Runs pass(item, block) in Pass::blocks(item) blocks for each item.
template <class Item, class Pass>
void launch(const Queue& queue, const std::vector<Item>& items, const Pass& pass) {
  check(cudaSetDevice(queue.device));
  for (size_t done = 0; done < items.size(); done += Table<Item>::kCapacity) {
    Table<Item> table{};
    table.count = int(std::min<size_t>(Table<Item>::kCapacity, items.size() - done));
    for (int i = 0; i < table.count; ++i) {
      table.items[i] = items[done + i];
      table.first_block[i + 1] = table.first_block[i] + pass.blocks(table.items[i]);
    }
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(table.first_block[table.count]);
    config.blockDim = dim3(kThreads);
    config.stream = reinterpret_cast<cudaStream_t>(queue.stream);
    check(cudaLaunchKernelEx(&config, run<Item, Pass>, table, pass));
  }
}

// An item for each operand, which is the item's first member.
template <class Item, class Operand>
std::vector<Item> with_no_scratch(const std::vector<Operand>& operands) {
  std::vector<Item> items;
  for (const Operand& operand : operands) items.push_back({operand});
  return items;
}

// Gives each item's `scratch` room for size(item) doubles.
template <class Item, class Size>
void give_scratch(const Queue& queue, std::vector<Item>& items, const Size& size) {
  int64_t total = 0;
  for (const Item& item : items) total += size(item);
  double* next = reinterpret_cast<double*>(queue.allocate(total));
  for (Item& item : items) {
    item.scratch = next;
    next += size(item);
  }
}

// Calls function(0.0f, the items computed in float) and function(0.0, those computed in double).
template <class Item, class Function>
void by_compute_type(const std::vector<Item>& items, const Function& function) {
  std::vector<Item> singles, doubles;
  for (const Item& item : items) {
    (item.dtype() == DType::kFloat64 ? doubles : singles).push_back(item);
  }
  if (!singles.empty()) function(float{}, singles);
  if (!doubles.empty()) function(double{}, doubles);
}

// Sums have a fixed order and use no atomics, so a step gives the same bits every time.
RG_DEVICE double warp_sum(double value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  }
  return value;
}

// Every thread of the block must call this, and every thread gets the sum.
RG_DEVICE double block_sum(double value) {
  __shared__ double of_warp[kWarps];
  value = warp_sum(value);
  __syncthreads();  // the call before may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  double sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp];
  return sum;
}

// Leaves this block's part of a sum for `total` to read in a later launch.
RG_DEVICE void post(double* parts, Block block, double value) {
  value = block_sum(value);
  if (threadIdx.x == 0) parts[block.index] = value;
}

RG_DEVICE double total(const double* parts, int64_t count) {
  double sum = 0;
  for (int64_t i = threadIdx.x; i < count; i += kThreads) sum += parts[i];
  return block_sum(sum);
}

}  // namespace rg::gpu

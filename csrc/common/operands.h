// What the kernels work on and with: rgkernels/core/operands.py as plain structs.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define RG_INLINE __host__ __device__ __forceinline__
#else
#define RG_INLINE inline __attribute__((always_inline))
#endif

namespace rg {

// In the order of COMPUTE_DTYPE in rgkernels/core/operands.py.
enum class DType : int32_t { kFloat32, kFloat64, kBFloat16, kFloat16 };

RG_INLINE int64_t size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// A pointer that knows its dtype. It is null where a method does not need it.
struct Array {
  void* data;
  DType dtype;

  RG_INLINE Array operator+(int64_t entries) const {
    return {data ? static_cast<char*>(data) + entries * size_of(dtype) : nullptr, dtype};
  }
};

enum class Stage : int32_t { kNone, kSign, kEf21, kNeurons };

struct Method {
  Stage before;
  bool polar;
  Stage after;
  bool downlink;
};

struct Settings {
  Method method;
  double lr, weight_decay, momentum;
  bool nesterov, coupled, cautious;
  uint64_t seed;
  double beta2;
  bool renormalize;
  bool moves = true;  // if not, the parameter is overwritten with lambda D
};

// One independent matrix of a parameter, as stored. A float64 parameter has only float64 arrays;
// any other has none, and its estimator, residual, direction and second moment are float32.
struct Matrix {
  int64_t rows, cols;
  int64_t stride;  // entries from one row to the next, in every full-size array
  bool transposed;
  double scale;  // the learning-rate multiplier
  // Without a momentum, the gradient is M.
  Array param, grad, momentum, estimator, residual, direction, second_moment;
  // These key and place the random bits of a 16-bit parameter.
  uint32_t index;
  const int64_t* step;
  int64_t position;
};

// A matrix of any dtype whose rows are contiguous.
struct Strided {
  Array array;
  int64_t rows, cols, stride;
};

// A flat array with its signs at one bit an entry. `scale` is one value of its compute dtype.
struct Signs {
  Array values;
  int64_t size;
  uint8_t* bits;
  void* scale;
  uint32_t key;
};

}  // namespace rg

// Four neighbouring entries to and from arrays of any dtype. A full, aligned quad is one access.
// The dtype is tested at run time: a whole block takes the same branch, and one kernel serves all.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/random.h"
#include "cuda/launch.cuh"

#define RG_EACH_LANE(lane) _Pragma("unroll") for (int lane = 0; lane < kQuad; ++lane)

namespace rg::gpu {

constexpr int kQuad = 4;

template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  T lanes[kQuad];

  RG_DEVICE T& operator[](int lane) { return lanes[lane]; }
  RG_DEVICE T operator[](int lane) const { return lanes[lane]; }
};

// `count` entries of a row, from `col` on.
struct Span {
  int64_t row, col;
  int count;
};

RG_DEVICE Span span_at(int64_t row, int64_t col, int64_t cols) {
  return {row, col, cols - col < kQuad ? int(cols - col) : kQuad};
}

template <class Stored>
RG_DEVICE bool is_whole_quad(const Stored* at, int count) {
  return count == kQuad && reinterpret_cast<uintptr_t>(at) % alignof(Quad<Stored>) == 0;
}

// Lanes from `count` on are zero.
template <class Stored>
RG_DEVICE Quad<Stored> load(const Stored* at, int count) {
  if (is_whole_quad(at, count)) return *reinterpret_cast<const Quad<Stored>*>(at);
  Quad<Stored> quad;
  RG_EACH_LANE(i) quad[i] = i < count ? at[i] : Stored{};
  return quad;
}

template <class Stored>
RG_DEVICE void store(Stored* at, Quad<Stored> quad, int count) {
  if (is_whole_quad(at, count)) {
    *reinterpret_cast<Quad<Stored>*>(at) = quad;
  } else {
    RG_EACH_LANE(i) if (i < count) at[i] = quad[i];
  }
}

// T is double for a float64 array, and float for any other.
template <class T>
RG_DEVICE Quad<T> load(Array array, int64_t at, int count) {
  if (std::is_same_v<T, double> || array.dtype == DType::kFloat32) {
    return load(static_cast<const T*>(array.data) + at, count);
  }
  const Quad<uint16_t> bits = load(static_cast<const uint16_t*>(array.data) + at, count);
  Quad<T> quad;
  RG_EACH_LANE(i) {
    quad[i] = array.dtype == DType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(bits[i]))
                                              : __half2float(__ushort_as_half(bits[i]));
  }
  return quad;
}

// Rounds to nearest.
template <class T>
RG_DEVICE void store(Array array, int64_t at, Quad<T> quad, int count) {
  if (std::is_same_v<T, double> || array.dtype == DType::kFloat32) {
    store(static_cast<T*>(array.data) + at, quad, count);
  } else {
    Quad<uint16_t> bits;
    RG_EACH_LANE(i) {
      bits[i] = array.dtype == DType::kBFloat16
                    ? __bfloat16_as_ushort(__float2bfloat16_rn(float(quad[i])))
                    : __half_as_ushort(__float2half_rn(float(quad[i])));
    }
    store(static_cast<uint16_t*>(array.data) + at, bits, count);
  }
}

template <class T>
RG_DEVICE Quad<T> load(const Strided& matrix, Span span) {
  return load<T>(matrix.array, span.row * matrix.stride + span.col, span.count);
}

template <class T>
RG_DEVICE void store(const Strided& matrix, Span span, Quad<T> quad) {
  store(matrix.array, span.row * matrix.stride + span.col, quad, span.count);
}

// Writes new values of a parameter, and returns them as stored: a 16-bit one is rounded
// stochastically. `position` is that of the parameter's entry 0 in its stream of random bits.
template <class T>
RG_DEVICE Quad<T> store_parameter(Array param, int64_t at, Quad<T> quad, int count, uint32_t key,
                                  int64_t position) {
  if constexpr (std::is_same_v<T, float>) {
    if (param.dtype != DType::kFloat32) {
      RG_EACH_LANE(i) {
        const uint32_t random = random_bits(key, uint32_t(position + at) + i);
        quad[i] = round_stochastically(quad[i], random, param.dtype);
      }
    }
  }
  store(param, at, quad, count);
  return quad;
}

template <class T>
RG_DEVICE Quad<T> operator-(Quad<T> a, Quad<T> b) {
  RG_EACH_LANE(i) a[i] -= b[i];
  return a;
}

template <class T>
RG_DEVICE Quad<T> operator*(Quad<T> quad, T factor) {
  RG_EACH_LANE(i) quad[i] *= factor;
  return quad;
}

template <class T>
RG_DEVICE Quad<T> signs_of(Quad<T> quad) {
  RG_EACH_LANE(i) quad[i] = sign(quad[i]);
  return quad;
}

// Sums are doubles, in which no finite float overflows or underflows.
template <class T>
RG_DEVICE double dot(Quad<T> a, Quad<T> b) {
  double sum = 0;
  RG_EACH_LANE(i) sum += double(a[i]) * double(b[i]);
  return sum;
}

template <class T>
RG_DEVICE double sum_of_squares(Quad<T> quad) {
  return dot(quad, quad);
}

template <class T>
RG_DEVICE double sum_of_magnitudes(Quad<T> quad) {
  double sum = 0;
  RG_EACH_LANE(i) sum += double(magnitude(quad[i]));
  return sum;
}

}  // namespace rg::gpu

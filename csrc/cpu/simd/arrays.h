// Vectors to and from arrays of any dtype. The dtype is tested at run time: the branch is
// predicted, and these loops wait for memory anyway.
#pragma once

#include "cpu/simd/vectors.h"

namespace rg::RG_ISA {

RG_INLINE Floats from_float16(Shorts shorts) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(shorts));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(__m128i(shorts));
#else
  const Words half = __builtin_convertvector(shorts, Words);
  const Words body = half & 0x7fffu;
  const Words rebias = Words{} + (112u << 23);
  const Words normal = (body << 13) + (body >= 0x7c00u ? rebias + rebias : rebias);
  const Words subnormal = Words(__builtin_convertvector(Ints(body), Floats) * 0x1p-24f);
  return Floats((body < 0x400u ? subnormal : normal) | (half & 0x8000u) << 16);
#endif
}

RG_INLINE Shorts to_float16(Floats x) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__)
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words body = Words(absolute(x));
  const Words normal = (body - (112u << 23) + 0xfffu + (body >> 13 & 1u)) >> 13;
  // Adding 0.5 leaves units of 2^-24, the spacing of the subnormals, in the low bits.
  const Words subnormal = Words(absolute(x) + 0.5f) & 0x7ffu;
  const Words beyond = body > 0x7f800000u ? Words{} + 0x7e00u : Words{} + 0x7c00u;
  const Words half = body >= (143u << 23) ? beyond : body < (113u << 23) ? subnormal : normal;
  return __builtin_convertvector(half | (Words(x) >> 16 & 0x8000u), Shorts);
#endif
}

RG_INLINE Floats from_bfloat16(Shorts shorts) {
  return Floats(__builtin_convertvector(shorts, Words) << 16);
}

RG_INLINE Shorts to_bfloat16(Floats x) {
  const Words nearest = (Words(x) + 0x7fffu + (Words(x) >> 16 & 1u)) >> 16;
  return __builtin_convertvector(x == x ? nearest : Words{} + 0x7fc0u, Shorts);
}

// T is double for a float64 array, and float for any other.
template <class T>
RG_INLINE Vec<T> load(Array array, int64_t at, int count) {
  if constexpr (std::is_same_v<T, float>) {
    if (array.dtype != DType::kFloat32) {
      const Shorts shorts = load_bytes<Shorts>(static_cast<uint16_t*>(array.data) + at, 2 * count);
      return array.dtype == DType::kBFloat16 ? from_bfloat16(shorts) : from_float16(shorts);
    }
  }
  return load(static_cast<const T*>(array.data) + at, count);
}

// The hardware's prefetcher stops at each page, and a user's arrays are seldom in a near cache.
RG_INLINE void prefetch_ahead(Array array, int64_t at) {
  constexpr int64_t kBytesAhead = 2048;
  __builtin_prefetch(static_cast<char*>(array.data) + at * size_of(array.dtype) + kBytesAhead);
}

// Rounds to nearest.
template <class T>
RG_INLINE void store(Array array, int64_t at, Vec<T> value, int count) {
  if constexpr (std::is_same_v<T, float>) {
    if (array.dtype != DType::kFloat32) {
      const Shorts shorts =
          array.dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
      return store_bytes(static_cast<uint16_t*>(array.data) + at, shorts, 2 * count);
    }
  }
  store(static_cast<T*>(array.data) + at, value, count);
}

// Writes new values of a parameter; a 16-bit one is rounded stochastically.
struct ParameterWriter {
  Array param;
  uint32_t key;
  int64_t position;

  // Returns the values as they were stored.
  template <class T>
  RG_INLINE Vec<T> write(int64_t at, Vec<T> value, int count) const {
    if constexpr (std::is_same_v<T, float>) {
      if (param.dtype != DType::kFloat32) {
        const Words random = random_bits(key, lane_numbers() + uint32_t(position + at));
        value = round_stochastically(value, random, param.dtype);
      }
    }
    store<T>(param, at, value, count);
    return value;
  }
};

// Calls `function` with a float or a double: the type in which `dtype` is computed.
template <class Function>
void with_compute_type(DType dtype, const Function& function) {
  dtype == DType::kFloat64 ? function(double{}) : function(float{});
}

}  // namespace rg::RG_ISA

// The few vector words that let one kernel source serve every instruction set.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "common/random.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define RG_UNROLL _Pragma("GCC unroll 16")
#define RG_LAMBDA __attribute__((always_inline))

namespace rg::RG_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T>
constexpr int kLanesOf = kLanes * 4 / sizeof(T);
template <class T>
using Vec = typename VectorOf<T, kLanesOf<T>>::Type;
using Floats = Vec<float>;
using Doubles = Vec<double>;
using Ints = Vec<int32_t>;
using Words = Vec<uint32_t>;
using Shorts = typename VectorOf<uint16_t, kLanes>::Type;

constexpr int64_t ceil_div(int64_t size, int64_t unit) { return (size + unit - 1) / unit; }
constexpr int64_t round_up(int64_t size, int64_t unit) { return ceil_div(size, unit) * unit; }

template <class T>
RG_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};
}

// 0, 1, 2, ...
RG_INLINE Words lane_numbers() {
  Words numbers{};
  RG_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The first `bytes` of a vector from memory; the rest is zero.
template <class V>
RG_INLINE V load_bytes(const void* from, int64_t bytes = sizeof(V)) {
#ifdef __AVX512F__
  if (bytes < int64_t{sizeof(V)}) {
    const uint64_t mask = (uint64_t{1} << bytes) - 1;
    if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi8(mask, from));
    if constexpr (sizeof(V) == 32) return V(_mm256_maskz_loadu_epi8(uint32_t(mask), from));
  }
  bytes = sizeof(V);
#endif
  V value{};
  std::memcpy(&value, from, bytes);
  return value;
}

template <class V>
RG_INLINE void store_bytes(void* to, V value, int64_t bytes = sizeof(V)) {
#ifdef __AVX512F__
  if (bytes < int64_t{sizeof(V)}) {
    const uint64_t mask = (uint64_t{1} << bytes) - 1;
    if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, mask, __m512i(value));
    if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, mask, __m256i(value));
  }
  bytes = sizeof(V);
#endif
  std::memcpy(to, &value, bytes);
}

template <class T>
RG_INLINE Vec<T> load(const T* from, int count = kLanesOf<T>) {
  return load_bytes<Vec<T>>(from, count * int64_t{sizeof(T)});
}

template <class T>
RG_INLINE void store(T* to, Vec<T> value, int count = kLanesOf<T>) {
  store_bytes(to, value, count * int64_t{sizeof(T)});
}

template <class V>
RG_INLINE V larger(V x, V y) {
  return x > y ? x : y;
}

RG_INLINE Floats absolute(Floats x) { return Floats(Words(x) & 0x7fffffffu); }

RG_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

// Bit i is the top bit of lane i.
RG_INLINE uint32_t top_bits(Words x) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask(__m512i(x));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(__m256(x));
#else
  return x[0] >> 31 | x[1] >> 31 << 1 | x[2] >> 31 << 2 | x[3] >> 31 << 3;
#endif
}

// Each word of x and y holds two int16. Adds their dot product to `sum`, modulo 2^32.
RG_INLINE void add_pair_products(Words& sum, Words x, Words y) {
  // As assembly, since GCC copies the accumulator around the intrinsic.
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(x), "x"(y));
#elif defined(__AVX2__)
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(__m256i(x), __m256i(y))));
#elif defined(__SSE2__)
  sum += Words(_mm_madd_epi16(__m128i(x), __m128i(y)));
#elif defined(__aarch64__)
  const int16x8_t a = int16x8_t(x), b = int16x8_t(y);
  sum += Words(vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)));
#else
  sum += Words((Ints(x << 16) >> 16) * (Ints(y << 16) >> 16) + (Ints(x) >> 16) * (Ints(y) >> 16));
#endif
}

// The 16 bits of x from bit `Low` up, with those of y above them.
template <int Low>
RG_INLINE Words join_shorts(Words x, Words y) {
  x >>= Low, y <<= 16 - Low;
#ifdef __AVX512F__
  return Words(_mm512_mask_blend_epi16(0xaaaaaaaa, __m512i(x), __m512i(y)));
#else
  return (x & 0xffffu) | (y & 0xffff0000u);
#endif
}

RG_INLINE Words add_pairs(Words x, Words y) { return Words(Vec<uint16_t>(x) + Vec<uint16_t>(y)); }

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// Within each group of 2 * Span lanes: the low (or high) half of x, then that half of y.
template <int Span, int High, int... Lane>
RG_INLINE Floats join_halves(Floats x, Floats y, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, ((Lane & Span ? kLanes - Span : 0) + Lane + High * Span)...);
#else
  return __builtin_shuffle(x, y, Ints{((Lane & Span ? kLanes - Span : 0) + Lane + High * Span)...});
#endif
}

// Each even (or odd) word twice.
template <int Odd>
RG_INLINE Words load_doubled(const uint32_t* from) {
  Floats x;
#ifdef __AVX512F__
  // As assembly, since the load does this for nothing, but only if it is not shared.
  const Floats& memory = *reinterpret_cast<const Floats*>(from);
  if (Odd) asm("vmovshdup %1, %0" : "=v"(x) : "m"(memory));
  if (!Odd) asm("vmovsldup %1, %0" : "=v"(x) : "m"(memory));
#else
  x = Floats(load(from));
  x = join_halves<1, Odd>(x, x, kEachLane);
#endif
  return Words(x);
}

template <int Span = kLanes / 2>
RG_INLINE void transpose(Floats (&block)[kLanes]) {
  RG_UNROLL for (int row = 0; row < kLanes; ++row) {
    if (row & Span) continue;
    const Floats x = block[row], y = block[row + Span];
    block[row] = join_halves<Span, 0>(x, y, kEachLane);
    block[row + Span] = join_halves<Span, 1>(x, y, kEachLane);
  }
  if constexpr (Span > 1) transpose<Span / 2>(block);
}

// A vector in float64, in which no sum of float32 squares overflows or underflows.
template <class T>
struct Wide {
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Doubles parts[kParts] = {};

  Wide() = default;
  RG_INLINE explicit Wide(Vec<T> x) {
    if constexpr (kParts == 1) {
      parts[0] = x;
    } else {
#if defined(__AVX512F__)
      parts[0] = _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, 0));
      parts[1] = _mm512_maskz_cvtps_pd(0xff, _mm512_maskz_extractf32x8_ps(0xff, x, 1));
#elif defined(__AVX2__)
      parts[0] = _mm256_cvtps_pd(_mm256_castps256_ps128(x));
      parts[1] = _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1));
#else
      parts[0] = Doubles{x[0], x[1]};
      parts[1] = Doubles{x[2], x[3]};
#endif
    }
  }

  RG_INLINE void add_squares(Vec<T> x) {
    const Wide wide(x);
    RG_UNROLL for (int i = 0; i < kParts; ++i) parts[i] += wide.parts[i] * wide.parts[i];
  }
  RG_INLINE void add_magnitudes(Vec<T> x) {
    const Wide wide(magnitude(x));
    RG_UNROLL for (int i = 0; i < kParts; ++i) parts[i] += wide.parts[i];
  }
  RG_INLINE double operator[](int lane) const {
    return parts[lane / kLanesOf<double>][lane % kLanesOf<double>];
  }
  RG_INLINE double total() const {
    const Doubles folded = kParts == 1 ? parts[0] : parts[0] + parts[kParts - 1];
    double sum = 0;
    RG_UNROLL for (int lane = 0; lane < kLanesOf<double>; ++lane) sum += folded[lane];
    return sum;
  }
};

}  // namespace rg::RG_ISA

// Counter-based random bits and stochastic rounding, bit for bit those of the torch fallback.
// V is float and U is uint32_t, or both are vectors.
#pragma once

#include <cstring>

#include "common/arithmetic.h"

namespace rg {

template <class To, class From>
RG_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// The two rounds of lowbias32, from Chris Wellons's hash prospector. The top 16 bits are final.
template <class U>
RG_INLINE U scramble(U word) {
  word = (word ^ (word >> 16)) * 0x7feb352du;
  return (word ^ (word >> 15)) * 0x846ca68bu;
}

RG_INLINE uint32_t mix(uint32_t word) {
  word = scramble(word);
  return word ^ (word >> 16);
}

RG_INLINE uint32_t stream_key(uint64_t seed, uint32_t index, int64_t step) {
  return mix(mix(mix(mix(uint32_t(seed >> 32)) ^ uint32_t(seed)) + index) + uint32_t(step));
}

template <class U>
RG_INLINE U random_bits(uint32_t key, U position) {
  return scramble(position * 0x9e3779b9u + key);
}

// A neighbour of x that the 16-bit `dtype` holds exactly, chosen so that the mean is x.
template <class V, class U>
RG_INLINE V round_stochastically(V x, U random, DType dtype) {
  V rounded;
  if (dtype == DType::kBFloat16) {
    rounded = bit_cast<V>((bit_cast<U>(x) + (random >> 16)) & 0xffff0000u);
  } else {
    // Subnormals share the spacing of the lowest normal binade, so they are rounded there.
    const V tiny = V{} + 0x1p-14f;
    const V lift = magnitude(x) < tiny ? (x < 0 ? -tiny : tiny) : V{};
    rounded = bit_cast<V>((bit_cast<U>(x + lift) + (random >> 19)) & 0xffffe000u) - lift;
  }
  return x == x ? rounded : x;
}

}  // namespace rg

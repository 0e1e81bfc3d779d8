// CUDA's bfloat16 conversions, on the host. A value is its bits.
#pragma once

#include "common/random.h"

inline uint16_t __ushort_as_bfloat16(uint16_t bits) { return bits; }
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
inline float __bfloat162float(uint16_t bits) { return rg::bit_cast<float>(uint32_t(bits) << 16); }

inline uint16_t __float2bfloat16_rn(float x) {
  const uint32_t bits = rg::bit_cast<uint32_t>(x);
  return x == x ? uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16) : 0x7fff;
}

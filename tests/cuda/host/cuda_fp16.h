// CUDA's float16 conversions, on the host.
#pragma once

#include "common/random.h"

inline _Float16 __ushort_as_half(uint16_t bits) { return rg::bit_cast<_Float16>(bits); }
inline uint16_t __half_as_ushort(_Float16 half) { return rg::bit_cast<uint16_t>(half); }
inline float __half2float(_Float16 half) { return half; }
inline _Float16 __float2half_rn(float x) { return _Float16(x); }

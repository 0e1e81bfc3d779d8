// Eight neighbouring entries to and from arrays of any dtype. A full, aligned octet moves in
// words of 16 bytes.
// The dtype is tested at run time: a whole block takes the same branch, and one kernel serves all.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "common/random.h"
#include "cuda/launch.cuh"

#define RG_EACH_LANE(lane) _Pragma("unroll") for (int lane = 0; lane < kOctet; ++lane)

namespace rg::gpu {

constexpr int kOctet = 8;

template <class T>
struct alignas(16) Octet {
  T lanes[kOctet];

  RG_DEVICE T& operator[](int lane) { return lanes[lane]; }
  RG_DEVICE T operator[](int lane) const { return lanes[lane]; }
};

// `count` entries of a row, from `col` on.
struct Span {
  int64_t row, col;
  int count;
};

RG_DEVICE Span span_at(int64_t row, int64_t col, int64_t cols) {
  return {row, col, cols - col < kOctet ? int(cols - col) : kOctet};
}

template <class Stored>
RG_DEVICE bool is_whole_octet(const Stored* at, int count) {
  return count == kOctet && reinterpret_cast<uintptr_t>(at) % alignof(Octet<Stored>) == 0;
}

// Lanes from `count` on are zero.
template <class Stored>
RG_DEVICE Octet<Stored> load(const Stored* at, int count) {
  if (is_whole_octet(at, count)) return *reinterpret_cast<const Octet<Stored>*>(at);
  Octet<Stored> octet;
  RG_EACH_LANE(i) octet[i] = i < count ? at[i] : Stored{};
  return octet;
}

template <class Stored>
RG_DEVICE void store(Stored* at, Octet<Stored> octet, int count) {
  if (is_whole_octet(at, count)) {
    *reinterpret_cast<Octet<Stored>*>(at) = octet;
  } else {
    RG_EACH_LANE(i) if (i < count) at[i] = octet[i];
  }
}

// An octet's bits, as they are in memory. A thread waits for a load only when it uses the result,
// so a pass fetches from all its arrays before it converts any. T is double for a float64 array,
// and float for any other.
template <class T>
class Fetched {
 public:
  RG_DEVICE Fetched(Array array, int64_t at, int count) : dtype_(array.dtype) {
    if (is_wide()) {
      bits_ = load(static_cast<const T*>(array.data) + at, count);
    } else {
      const Pairs pairs = load_pairs(static_cast<const uint16_t*>(array.data) + at, count);
      RG_EACH_LANE(i) bits_[i] = i < kOctet / 2 ? bit_cast<float>(pairs.words[i % 4]) : 0;
    }
  }
  RG_DEVICE Fetched(const Strided& matrix, Span span)
      : Fetched(matrix.array, span.row * matrix.stride + span.col, span.count) {}

  RG_DEVICE Octet<T> values() const {
    if (is_wide()) return bits_;
    Octet<T> octet;
    RG_EACH_LANE(i) {
      const uint16_t half = uint16_t(bit_cast<uint32_t>(float(bits_[i / 2])) >> i % 2 * 16);
      octet[i] = dtype_ == DType::kBFloat16 ? __bfloat162float(__ushort_as_bfloat16(half))
                                            : __half2float(__ushort_as_half(half));
    }
    return octet;
  }

 private:
  struct alignas(16) Pairs {
    uint32_t words[kOctet / 2];
  };

  static RG_DEVICE Pairs load_pairs(const uint16_t* at, int count) {
    if (is_whole_octet(at, count)) return *reinterpret_cast<const Pairs*>(at);
    Pairs pairs{};
    RG_EACH_LANE(i) pairs.words[i / 2] |= (i < count ? uint32_t{at[i]} : 0) << i % 2 * 16;
    return pairs;
  }

  RG_DEVICE bool is_wide() const { return std::is_same_v<T, double> || dtype_ == DType::kFloat32; }

  DType dtype_;
  Octet<T> bits_;
};

template <class T>
RG_DEVICE Octet<T> load(Array array, int64_t at, int count) {
  return Fetched<T>(array, at, count).values();
}

// A learning rate on the device is read there, so that a replayed graph follows its schedule.
RG_DEVICE double read_rate(Array lr, double otherwise) {
  if (!lr.data) return otherwise;
  return lr.dtype == DType::kFloat64 ? load<double>(lr, 0, 1)[0] : load<float>(lr, 0, 1)[0];
}

// Rounds to nearest.
template <class T>
RG_DEVICE void store(Array array, int64_t at, Octet<T> octet, int count) {
  if (std::is_same_v<T, double> || array.dtype == DType::kFloat32) {
    store(static_cast<T*>(array.data) + at, octet, count);
  } else {
    Octet<uint16_t> bits;
    RG_EACH_LANE(i) {
      bits[i] = array.dtype == DType::kBFloat16
                    ? __bfloat16_as_ushort(__float2bfloat16_rn(float(octet[i])))
                    : __half_as_ushort(__float2half_rn(float(octet[i])));
    }
    store(static_cast<uint16_t*>(array.data) + at, bits, count);
  }
}

template <class T>
RG_DEVICE Octet<T> load(const Strided& matrix, Span span) {
  return load<T>(matrix.array, span.row * matrix.stride + span.col, span.count);
}

template <class T>
RG_DEVICE void store(const Strided& matrix, Span span, Octet<T> octet) {
  store(matrix.array, span.row * matrix.stride + span.col, octet, span.count);
}

// Writes new values of a parameter, and returns them as stored: a 16-bit one is rounded
// stochastically. `position` is that of the parameter's entry 0 in its stream of random bits.
template <class T>
RG_DEVICE Octet<T> store_parameter(Array param, int64_t at, Octet<T> octet, int count, uint32_t key,
                                   int64_t position) {
  if constexpr (std::is_same_v<T, float>) {
    if (param.dtype != DType::kFloat32) {
      RG_EACH_LANE(i) {
        const uint32_t random = random_bits(key, uint32_t(position + at) + i);
        octet[i] = round_stochastically(octet[i], random, param.dtype);
      }
    }
  }
  store(param, at, octet, count);
  return octet;
}

template <class T>
RG_DEVICE Octet<T> operator-(Octet<T> a, Octet<T> b) {
  RG_EACH_LANE(i) a[i] -= b[i];
  return a;
}

template <class T>
RG_DEVICE Octet<T> operator*(Octet<T> octet, T factor) {
  RG_EACH_LANE(i) octet[i] *= factor;
  return octet;
}

template <class T>
RG_DEVICE Octet<T> signs_of(Octet<T> octet) {
  RG_EACH_LANE(i) octet[i] = sign(octet[i]);
  return octet;
}

// Sums are doubles, in which no finite float overflows or underflows.
template <class T>
RG_DEVICE double dot(Octet<T> a, Octet<T> b) {
  double sum = 0;
  RG_EACH_LANE(i) sum += double(a[i]) * double(b[i]);
  return sum;
}

template <class T>
RG_DEVICE double sum_of_squares(Octet<T> octet) {
  return dot(octet, octet);
}

template <class T>
RG_DEVICE double sum_of_magnitudes(Octet<T> octet) {
  double sum = 0;
  RG_EACH_LANE(i) sum += double(magnitude(octet[i]));
  return sum;
}

}  // namespace rg::gpu

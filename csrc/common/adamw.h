// AdamW on a 16-bit parameter, with float32 moments: rgkernels/core/adamw.py as plain structs.
#pragma once

#include <cmath>

#include "common/random.h"

namespace rg::adamw {

struct Settings {
  double lr, beta1, beta2, eps, weight_decay;
  bool maximize;
  uint64_t seed;
};

struct Slot {
  int64_t size;
  Array param, grad;
  float *mean, *square, *peak;  // the last is null without amsgrad
  const float* step;            // which counts this one already
  uint32_t index;
  int64_t position;
};

// The arithmetic of one entry. V is float, or a vector of them.
struct Arithmetic {
  float sign, blend1, blend2, eps, decay, rate, spread;
  uint32_t key;

  RG_INLINE Arithmetic(const Settings& settings, double lr, const Slot& slot)
      : sign(settings.maximize ? -1.0f : 1.0f),
        blend1(float(1 - settings.beta1)),
        blend2(float(1 - settings.beta2)),
        eps(float(settings.eps)),
        decay(float(lr * settings.weight_decay)),
        rate(float(lr) / bias(blend1, *slot.step)),
        spread(1 / std::sqrt(bias(blend2, *slot.step))),
        key(stream_key(settings.seed, slot.index, int64_t(*slot.step))) {}

  template <class V>
  RG_INLINE void advance(V& mean, V& square, V grad) const {
    mean += blend1 * (sign * grad - mean);
    square = (1 - blend2) * square + blend2 * grad * grad;
  }

  // `root` is that of the second moment, or of its peak.
  template <class V>
  RG_INLINE V moved(V weight, V mean, V root) const {
    return weight - (decay * weight + rate * mean / (spread * root + eps));
  }

 private:
  // 1 - beta^step, with no float64, which most GPUs are slow at.
  static RG_INLINE float bias(float blend, float step) { return -expm1f(step * log1pf(-blend)); }
};

}  // namespace rg::adamw

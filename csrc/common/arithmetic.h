// The arithmetic of one entry. V is float or double on a GPU, and a vector of them on a CPU.
#pragma once

#include "common/operands.h"

namespace rg {

template <class V>
RG_INLINE V magnitude(V x) {
  return x < 0 ? -x : x;
}

// -1, 0 or 1, but NaN where x is not finite: a broken gradient must not become a finite step.
template <class V>
RG_INLINE V sign(V x) {
  const V zero{};
  return (x > 0 ? zero + 1 : x < 0 ? zero - 1 : zero) + x * 0;
}

// C(y) = mean|Y| sign(y). A mean that is not finite makes the whole matrix NaN.
template <class V, class T>
RG_INLINE V compress(V y, T mean_magnitude) {
  return sign(y) * (mean_magnitude + mean_magnitude * 0);
}

template <class V, class T>
RG_INLINE V ef21(V estimator, V target, T mean_error) {
  return estimator + compress(target - estimator, mean_error);
}

template <class T>
struct MomentumRule {
  T keep, blend, coupled_decay;
  bool nesterov;

  RG_INLINE explicit MomentumRule(const Settings& settings)
      : keep(T(settings.momentum)),
        blend(T(1 - settings.momentum)),
        coupled_decay(settings.coupled ? T(settings.weight_decay) : 0),
        nesterov(settings.nesterov) {}

  // Advances `buffer` and returns M. `grad` already holds any coupled decay.
  template <class V>
  RG_INLINE V advance(V& buffer, V grad) const {
    const V fresh = blend * grad;
    buffer = keep * buffer + fresh;
    return nesterov ? keep * buffer + fresh : buffer;
  }
};

template <class T>
struct UpdateRule {
  T rate, decay;
  bool cautious;

  RG_INLINE UpdateRule(const Settings& settings, double lr, double scale)
      : rate(T(lr * scale)),
        decay(settings.coupled ? 0 : T(lr * settings.weight_decay)),
        cautious(settings.cautious) {}

  // What to add to `weight`: -lr (lambda D + wd W).
  template <class V>
  RG_INLINE V displacement(V weight, V direction) const {
    if (cautious) weight = direction * weight >= 0 ? weight : V{};
    return -rate * direction - decay * weight;
  }
};

}  // namespace rg

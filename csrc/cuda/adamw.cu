// AdamW on 16-bit parameters, in one pass.
#include "cuda/sweep.cuh"

namespace rg::gpu {
namespace {

struct Entries {
  adamw::Slot slot;

  RG_INLINE Shape shape() const { return {1, slot.size}; }
};

struct AdamW : Sweep {
  adamw::Settings settings;
  Array lr;

  RG_DEVICE void operator()(const Entries& entries, Block block) const {
    const adamw::Slot& slot = entries.slot;
    const adamw::Arithmetic rule(settings, read_rate(lr, settings.lr), slot);
    sweep(entries.shape(), block, [&](Span span) {
      const auto [row, at, count] = span;
      const Fetched<float> weights(slot.param, at, count), grads(slot.grad, at, count);
      Octet<float> mean = load(slot.mean + at, count), square = load(slot.square + at, count);
      const Octet<float> grad = grads.values();
      RG_EACH_LANE(i) rule.advance(mean[i], square[i], grad[i]);
      store(slot.mean + at, mean, count);
      store(slot.square + at, square, count);
      if (slot.peak) {
        const Octet<float> peak = load(slot.peak + at, count);
        RG_EACH_LANE(i) square[i] = peak[i] > square[i] ? peak[i] : square[i];
        store(slot.peak + at, square, count);
      }
      Octet<float> weight = weights.values();
      RG_EACH_LANE(i) weight[i] = rule.moved(weight[i], mean[i], sqrtf(square[i]));
      store_parameter(slot.param, at, weight, count, rule.key, slot.position);
    });
  }
};

}  // namespace

void adamw_step(const Queue& queue, const std::vector<adamw::Slot>& slots,
                const adamw::Settings& settings, Array lr) {
  launch(queue, with_no_scratch<Entries>(slots), AdamW{{}, settings, lr});
}

}  // namespace rg::gpu

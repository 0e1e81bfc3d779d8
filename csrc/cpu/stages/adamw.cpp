// AdamW on 16-bit parameters, in one pass.
#include "cpu/kernels.h"
#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

void adamw_step(const std::vector<adamw::Slot>& slots, const adamw::Settings& settings,
                int threads) {
  std::vector<Job> jobs;
  for (const adamw::Slot& slot : slots) jobs.push_back(sweep_job(slot.size));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena) {
    const adamw::Slot slot = slots[index];
    const adamw::Arithmetic rule(settings, settings.lr, slot);
    const ParameterWriter weights{slot.param, rule.key, slot.position};
    sweep<float>(team, 1, slot.size, [=](int64_t, int64_t at, int count, auto&) RG_LAMBDA {
      for (const Array array : {slot.param, slot.grad}) prefetch_ahead(array, at);
      for (float* moment : {slot.mean, slot.square}) prefetch_ahead({moment, DType::kFloat32}, at);
      Floats mean = load(slot.mean + at, count), square = load(slot.square + at, count);
      rule.advance(mean, square, load<float>(slot.grad, at, count));
      store(slot.mean + at, mean, count);
      store(slot.square + at, square, count);
      if (slot.peak) {
        square = larger(load(slot.peak + at, count), square);
        store(slot.peak + at, square, count);
      }
      const Floats weight = load<float>(slot.param, at, count);
      weights.write<float>(at, rule.moved(weight, mean, square_root(square)), count);
    });
  });
}

}  // namespace rg::RG_ISA

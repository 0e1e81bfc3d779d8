// The apply stage, SignSGD's step, and the copy out of polar's workspace.
#include "cuda/lines.cuh"

namespace rg::gpu {
namespace {

// A learning rate on the device is read there, so that a replayed graph follows its schedule.
template <class T>
RG_DEVICE UpdateRule<T> update_rule(const Work& work, const Settings& settings, Array lr) {
  const double rate = !lr.data                      ? settings.lr
                      : lr.dtype == DType::kFloat64 ? load<double>(lr, 0, 1)[0]
                                                    : load<float>(lr, 0, 1)[0];
  return {settings, rate, work.matrix.scale};
}

RG_DEVICE float gain_for(Reading reading, const float* level) {
  return level ? float(reading.gain * fmin(1.0, reading.growth * *level)) : 1;
}

// The direction that polar left.
template <class T>
struct Direction {
  Reading reading;

  // Neurons lie along the longer side of the logical matrix: its rows, if it is square.
  static RG_INLINE Lines lines(const Work& work) {
    const Matrix& matrix = work.matrix;
    return {work, matrix.transposed ? matrix.rows > matrix.cols : matrix.rows >= matrix.cols};
  }
  RG_DEVICE auto reader(const Work& work) const {
    return [&work, gain = T(gain_for(reading, work.level))](Span span) {
      return load<T>(work.direction(), span) * gain;
    };
  }
};

// Posts the sum of |O - E|.
template <class T>
struct MeasureError : Sweep {
  Direction<T> direction;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const auto read = direction.reader(work);
    double sum = 0;
    sweep(work.shape(), block, [&](Span span) {
      sum += sum_of_magnitudes(read(span) - load<T>(work.view(work.matrix.estimator), span));
    });
    post(work.first_sums(), block, sum);
  }
};

// Advances the second moments, and turns each neuron's energy into its factor from O to D.
template <class T>
struct NeuronFactors {
  Settings settings;

  static int blocks(const Work&) { return 1; }

  RG_DEVICE void operator()(const Work& work, Block) const {
    const Lines neurons = Direction<T>::lines(work);
    const double width = work.shape().size() / double(neurons.count);
    const double norm = sqrt(total(neurons.values, neurons.count));
    const double gain = settings.renormalize ? sqrt(width) / at_least(norm, 1e-6) : 1;
    T* moments = static_cast<T*>(work.matrix.second_moment.data);
    double scaled_energy = 0;
    for (int64_t i = threadIdx.x; i < neurons.count; i += kThreads) {
      const double energy = gain * gain * neurons.values[i];
      moments[i] = T(settings.beta2 * moments[i] + (1 - settings.beta2) / width * energy);
      const double factor = 1 / sqrt(at_least(moments[i], 1e-10));
      scaled_energy += energy * factor * factor;
      neurons.values[i] = factor;
    }
    const double restore = gain * gain * norm / at_least(sqrt(block_sum(scaled_energy)), 1e-10);
    for (int64_t i = threadIdx.x; i < neurons.count; i += kThreads) neurons.values[i] *= restore;
  }
};

template <class T>
RG_DEVICE Quad<T> moved(const UpdateRule<T>& rule, Quad<T> weight, Quad<T> direction) {
  RG_EACH_LANE(i) weight[i] += rule.displacement(weight[i], direction[i]);
  return weight;
}

// Moves the parameter along after(O). With a downlink it moves the exact model alone, and posts
// the sum of |X - W|.
template <class T>
struct Move : Sweep {
  Settings settings;
  Array lr;
  Direction<T> direction;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const Stage stage = settings.method.after;
    const auto read = direction.reader(work);
    const Weights<T> weights(work, settings);
    const UpdateRule<T> rule = update_rule<T>(work, settings, lr);
    const Lines neurons = Direction<T>::lines(work);
    T mean_error = 0;
    if (stage == Stage::kEf21) {
      mean_error = T(total(work.first_sums(), block.count) / work.shape().size());
    }
    double sum = 0;
    sweep(work.shape(), block, [&](Span span) {
      const Quad<T> weight = weights.read(span);
      Quad<T> quad = read(span);
      if (stage == Stage::kSign) quad = signs_of(quad);
      if (stage == Stage::kNeurons) quad = neurons.scale(span, quad);
      if (stage == Stage::kEf21) {
        quad = estimate(work.view(work.matrix.estimator), span, quad, mean_error);
      }
      if (settings.method.downlink) {
        Quad<T> gap = load<T>(work.view(work.matrix.residual), span);
        RG_EACH_LANE(i) gap[i] += rule.displacement(weight[i] + gap[i], quad[i]);
        store(work.view(work.matrix.residual), span, gap);
        sum += sum_of_magnitudes(gap);
      } else {
        weights.write(span, moved(rule, weight, quad));
      }
    });
    if (settings.method.downlink) post(work.second_sums(), block, sum);
  }
};

// W <- W + C(X - W). The residual takes up W's rounding, so that X does not move.
template <class T>
struct FollowExact : Sweep {
  Settings settings;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const Weights<T> weights(work, settings);
    const T mean_gap = T(total(work.second_sums(), block.count) / work.shape().size());
    sweep(work.shape(), block, [&](Span span) {
      const Quad<T> gap = load<T>(work.view(work.matrix.residual), span);
      const Quad<T> before = weights.read(span);
      Quad<T> after;
      RG_EACH_LANE(i) after[i] = before[i] + compress(gap[i], mean_gap);
      store(work.view(work.matrix.residual), span, gap - (weights.write(span, after) - before));
    });
  }
};

template <class T>
struct SignStep : Sweep {
  Settings settings;
  Array lr;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const Momentum<T> momentum(work, settings);
    const Weights<T> weights(work, settings);
    const UpdateRule<T> rule = update_rule<T>(work, settings, lr);
    sweep(work.shape(), block, [&](Span span) {
      const Quad<T> weight = weights.read(span);
      weights.write(span, moved(rule, weight, signs_of(momentum.advance(span, true))));
    });
  }
};

struct Widen : Sweep {
  Reading reading;

  RG_DEVICE void operator()(const Transfer& transfer, Block block) const {
    const float gain = gain_for(reading, transfer.level);
    sweep(transfer.shape(), block, [&](Span span) {
      store(transfer.target, span, load<float>(transfer.source, span) * gain);
    });
  }
};

}  // namespace

void apply(const Queue& queue, Matrices matrices, Iterates directions, const Settings& settings,
           Array lr, Reading reading) {
  const Stage stage = settings.method.after;
  by_compute_type(plan_work(queue, matrices, directions, stage), [&](auto zero, const auto& works) {
    using T = decltype(zero);
    const Direction<T> direction{reading};
    if (stage == Stage::kEf21) launch(queue, works, MeasureError<T>{{}, direction});
    if (stage == Stage::kNeurons) {
      launch(queue, works, LineEnergies<Direction<T>>{direction});
      launch(queue, works, NeuronFactors<T>{settings});
    }
    launch(queue, works, Move<T>{{}, settings, lr, direction});
    if (settings.method.downlink) launch(queue, works, FollowExact<T>{{}, settings});
  });
}

void sign_step(const Queue& queue, Matrices matrices, const Settings& settings, Array lr) {
  by_compute_type(with_no_scratch<Work>(matrices), [&](auto zero, const auto& works) {
    launch(queue, works, SignStep<decltype(zero)>{{}, settings, lr});
  });
}

void widen(const Queue& queue, Iterates sources, Views targets, Reading reading) {
  std::vector<Transfer> transfers;
  for (size_t i = 0; i < targets.size(); ++i) {
    transfers.push_back({sources[i].matrix, targets[i], sources[i].level, nullptr});
  }
  launch(queue, transfers, Widen{{}, reading});
}

}  // namespace rg::gpu

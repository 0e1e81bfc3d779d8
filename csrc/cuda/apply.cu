// The apply stage, SignSGD's step, and the copy out of polar's workspace.
#include "cuda/lines.cuh"

namespace rg::gpu {
namespace {

template <class T>
RG_DEVICE UpdateRule<T> update_rule(const Work& work, const Settings& settings, Array lr) {
  return {settings, settings.moves ? read_rate(lr, settings.lr) : 1, work.matrix.scale};
}

RG_DEVICE float gain_for(Reading reading, const float* owed) {
  return owed ? float(reading.gain * *owed) : 1;
}

// The direction that polar left.
template <class T>
struct Direction {
  Reading reading;

  static RG_INLINE LineValues lines(const Work& work) {
    return {work, neurons_are_rows(work.matrix)};
  }
  RG_DEVICE auto reader(const Work& work) const {
    return [&work, gain = T(gain_for(reading, work.owed))](Span span) {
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
    const LineValues neurons = Direction<T>::lines(work);
    const NeuronRule rule(work.matrix, settings, total(neurons.values, neurons.count));
    T* moments = static_cast<T*>(work.matrix.second_moment.data);
    double scaled = 0;
    for (int64_t i = threadIdx.x; i < neurons.count; i += kThreads) {
      neurons.values[i] = rule.advance(moments[i], neurons.values[i], scaled);
    }
    const double restore = rule.restore(block_sum(scaled));
    for (int64_t i = threadIdx.x; i < neurons.count; i += kThreads) neurons.values[i] *= restore;
  }
};

template <class T>
RG_DEVICE Octet<T> moved(const UpdateRule<T>& rule, Octet<T> weight, Octet<T> direction) {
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
    const LineValues neurons = Direction<T>::lines(work);
    T mean_error = 0;
    if (stage == Stage::kEf21) {
      mean_error = T(total(work.first_sums(), block.count) / work.shape().size());
    }
    double sum = 0;
    sweep(work.shape(), block, [&](Span span) {
      const Fetched<T> fetched = weights.fetch(span);
      Octet<T> octet = read(span);
      const Octet<T> weight = fetched.values();
      if (stage == Stage::kSign) octet = signs_of(octet);
      if (stage == Stage::kNeurons) octet = neurons.scale(span, octet);
      if (stage == Stage::kEf21) {
        octet = estimate(work.view(work.matrix.estimator), span, octet, mean_error);
      }
      if (settings.method.downlink) {
        Octet<T> gap = load<T>(work.view(work.matrix.residual), span);
        RG_EACH_LANE(i) gap[i] += rule.displacement(weight[i] + gap[i], octet[i]);
        store(work.view(work.matrix.residual), span, gap);
        sum += sum_of_magnitudes(gap);
      } else {
        weights.write(span, settings.moves ? moved(rule, weight, octet) : octet * rule.rate);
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
      const Fetched<T> fetched = weights.fetch(span);
      const Octet<T> gap = load<T>(work.view(work.matrix.residual), span);
      const Octet<T> before = fetched.values();
      Octet<T> after;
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
      const Fetched<T> weight = weights.fetch(span);
      const Octet<T> signs = signs_of(momentum.advance(span, true));
      weights.write(span, settings.moves ? moved(rule, weight.values(), signs) : signs * rule.rate);
    });
  }
};

struct Widen : Sweep {
  Reading reading;

  RG_DEVICE void operator()(const Transfer& transfer, Block block) const {
    const float gain = gain_for(reading, transfer.owed);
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
    transfers.push_back({sources[i].matrix, targets[i], sources[i].owed, nullptr});
  }
  launch(queue, transfers, Widen{{}, reading});
}

}  // namespace rg::gpu

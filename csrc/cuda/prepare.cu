// The prepare stage, and polar's normalisation.
//
// A float16 direction must be scaled before it is stored, so a first pass computes M only to
// measure it. That moves no more bytes than a float32 copy of M would, and needs no room for one.
#include "cuda/lines.cuh"

namespace rg::gpu {
namespace {

// Sets what a matrix owes, and returns the root of the factor that normalises it: the factor itself
// may be beyond the range of a float. A matrix that is not finite gets NaN.
template <class T>
RG_DEVICE T normalize(Writing writing, const double* energies, float* owed, Block block) {
  if (!owed) return 1;
  const double energy = total(energies, block.count);
  const double norm = sqrt(energy + energy * 0);
  const double level = norm < writing.eps ? norm / writing.eps : 1;
  const double stored = at_least(level, writing.floor);
  if (block.index == 0 && threadIdx.x == 0) *owed = float(level / stored);
  return norm == 0 ? 0 : T(sqrt(writing.gain * stored / norm));
}

// The logical rows of M.
template <class T>
struct Rows {
  Settings settings;

  static RG_INLINE LineValues lines(const Work& work) { return {work, !work.matrix.transposed}; }
  RG_DEVICE auto reader(const Work& work) const {
    return [momentum = Momentum<T>(work, settings)](Span span) {
      return momentum.advance(span, false);
    };
  }
};

// Turns each row's energy into the factor that gives it the norm |M| / sqrt(rows).
struct Equilibrate {
  static int blocks(const Work&) { return 1; }

  RG_DEVICE void operator()(const Work& work, Block) const {
    const LineValues rows = Rows<float>::lines(work);
    const double target = sqrt(total(rows.values, rows.count) / double(rows.count));
    for (int64_t row = threadIdx.x; row < rows.count; row += kThreads) {
      rows.values[row] = target * inverse_norm(rows.values[row]);
    }
  }
};

// before(M), for any stage but EF21.
template <class T>
RG_DEVICE Octet<T> before(Stage stage, const Work& work, Span span, Octet<T> octet) {
  if (stage == Stage::kNeurons) return Rows<T>::lines(work).scale(span, octet);
  return stage == Stage::kSign ? signs_of(octet) : octet;
}

// Posts the sum of |M - E| for EF21, and else the sum of squares of before(M).
template <class T>
struct Measure : Sweep {
  Settings settings;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const Momentum<T> momentum(work, settings);
    const Stage stage = settings.method.before;
    double sum = 0;
    sweep(work.shape(), block, [&](Span span) {
      const Octet<T> octet = momentum.advance(span, false);
      if (stage == Stage::kEf21) {
        sum += sum_of_magnitudes(octet - load<T>(work.view(work.matrix.estimator), span));
      } else {
        sum += sum_of_squares(before(stage, work, span, octet));
      }
    });
    post(work.first_sums(), block, sum);
  }
};

// Advances the momentum and writes before(M), for any stage but EF21.
template <class T>
struct Advance : Sweep {
  Settings settings;
  Writing writing;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const Momentum<T> momentum(work, settings);
    const T root = normalize<T>(writing, work.first_sums(), work.owed, block);
    sweep(work.shape(), block, [&](Span span) {
      const Octet<T> octet =
          before(settings.method.before, work, span, momentum.advance(span, true));
      store(work.direction(), span, octet * root * root);
    });
  }
};

// Advances the momentum and the estimator, and posts the estimator's sum of squares.
template <class T>
struct AdvanceEstimator : Sweep {
  Settings settings;

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const Momentum<T> momentum(work, settings);
    const T mean_error = T(total(work.first_sums(), block.count) / work.shape().size());
    double sum = 0;
    sweep(work.shape(), block, [&](Span span) {
      const Octet<T> target = momentum.advance(span, true);
      sum += sum_of_squares(estimate(work.view(work.matrix.estimator), span, target, mean_error));
    });
    post(work.second_sums(), block, sum);
  }
};

struct SumSquares : Sweep {
  RG_DEVICE void operator()(const Transfer& transfer, Block block) const {
    double sum = 0;
    sweep(transfer.shape(), block,
          [&](Span span) { sum += sum_of_squares(load<float>(transfer.source, span)); });
    post(transfer.scratch, block, sum);
  }
};

template <class T>
struct Write : Sweep {
  Writing writing;

  RG_DEVICE void operator()(const Transfer& transfer, Block block) const {
    const T root = normalize<T>(writing, transfer.scratch, transfer.owed, block);
    sweep(transfer.shape(), block, [&](Span span) {
      store(transfer.target, span, load<T>(transfer.source, span) * root * root);
    });
  }
};

}  // namespace

void prepare(const Queue& queue, Matrices matrices, Iterates directions, const Settings& settings,
             Writing writing) {
  const Stage stage = settings.method.before;
  by_compute_type(plan_work(queue, matrices, directions, stage), [&](auto zero, const auto& works) {
    using T = decltype(zero);
    if (stage == Stage::kNeurons) {
      launch(queue, works, LineEnergies<Rows<T>>{{settings}});
      launch(queue, works, Equilibrate{});
    }
    if (stage == Stage::kEf21 || works[0].owed) {
      launch(queue, works, Measure<T>{{}, settings});
    }
    if (stage != Stage::kEf21) return launch(queue, works, Advance<T>{{}, settings, writing});

    launch(queue, works, AdvanceEstimator<T>{{}, settings});
    std::vector<Transfer> transfers;
    for (const Work& work : works) {
      transfers.push_back(
          {work.view(work.matrix.estimator), work.direction(), work.owed, work.second_sums()});
    }
    launch(queue, transfers, Write<T>{{}, writing});
  });
}

void narrow(const Queue& queue, Views sources, Iterates targets, Writing writing) {
  std::vector<Transfer> transfers;
  for (size_t i = 0; i < sources.size(); ++i) {
    transfers.push_back({sources[i], targets[i].matrix, targets[i].owed, nullptr});
  }
  give_scratch(queue, transfers, Sweep::blocks<Transfer>);
  launch(queue, transfers, SumSquares{});
  launch(queue, transfers, Write<float>{{}, writing});
}

}  // namespace rg::gpu

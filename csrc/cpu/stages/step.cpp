// The prepare and apply stages, alone or fused with polar into a whole step.
#include "cpu/polar/polar.h"
#include "cpu/stages/neurons.h"

namespace rg::RG_ISA {
namespace {

// One matrix's stages, a vector at a time. `at` counts entries from the matrix's first.
template <class T>
struct Entries {
  using V = Vec<T>;

  int64_t stride;
  Array grad, momentum;
  T *estimator, *residual;
  ParameterWriter weights;
  MomentumRule<T> momentum_rule;
  UpdateRule<T> update_rule;
  bool moves;

  Entries(const Matrix& matrix, const Settings& settings)
      : stride(matrix.stride),
        grad(matrix.grad),
        momentum(matrix.momentum),
        estimator(static_cast<T*>(matrix.estimator.data)),
        residual(static_cast<T*>(matrix.residual.data)),
        weights{matrix.param,
                matrix.step ? stream_key(settings.seed, matrix.index, *matrix.step) : 0,
                matrix.position},
        momentum_rule(settings),
        update_rule(settings, settings.moves ? settings.lr : 1, matrix.scale),
        moves(settings.moves) {}

  RG_INLINE V weight(int64_t at, int count) const {
    prefetch_ahead(weights.param, at);
    return load<T>(weights.param, at, count);
  }

  // Advances the momentum and returns M.
  RG_INLINE V advance(int64_t at, int count) const {
    prefetch_ahead(grad, at);
    V gradient = load<T>(grad, at, count);
    if (!momentum.data) return gradient;
    prefetch_ahead(momentum, at);
    if (momentum_rule.coupled_decay != 0) {
      const V exact = weight(at, count) + (residual ? load(residual + at, count) : V{});
      gradient += momentum_rule.coupled_decay * exact;
    }
    V buffer = load<T>(momentum, at, count);
    const V direction = momentum_rule.advance(buffer, gradient);
    store<T>(momentum, at, buffer, count);
    return direction;
  }

  // Moves the estimator toward `target` and returns it.
  RG_INLINE V estimate(int64_t at, int count, V target, T mean_error) const {
    const V moved = ef21(load(estimator + at, count), target, mean_error);
    store(estimator + at, moved, count);
    return moved;
  }

  RG_INLINE void move(int64_t at, int count, V direction) const {
    if (!moves) return store<T>(weights.param, at, update_rule.rate * direction, count);
    const V before = weight(at, count);
    weights.write<T>(at, before + update_rule.displacement(before, direction), count);
  }

  // Moves the exact model alone, and returns X - W.
  RG_INLINE V move_exact(int64_t at, int count, V direction) const {
    V gap = load(residual + at, count);
    gap += update_rule.displacement(weight(at, count) + gap, direction);
    store(residual + at, gap, count);
    return gap;
  }

  // W <- W + C(X - W). The residual takes up W's rounding, so that X does not move.
  RG_INLINE void follow_exact(int64_t at, int count, T mean_gap) const {
    const V before = weight(at, count), gap = load(residual + at, count);
    const V after = weights.write<T>(at, before + compress(gap, mean_gap), count);
    store(residual + at, gap + (before - after), count);
  }
};

// Writes before(M) to `x` and returns its sum of squares.
template <class T>
double prepare_matrix(Team& team, const Matrix& matrix, const Settings& settings, View<T> x) {
  const Entries<T> entries(matrix, settings);
  const Stage stage = settings.method.before;
  if (stage != Stage::kNeurons) x = joined(x, matrix.stride);
  const double total = sweep<T>(
      team, x.rows, x.cols, [=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
        const int64_t at = row * entries.stride + col;
        Vec<T> direction = entries.advance(at, count);
        if (stage == Stage::kSign) direction = sign(direction);
        store(x.at(row, col), direction, count);
        if (stage == Stage::kEf21) {
          sum.add_magnitudes(direction - load(entries.estimator + at, count));
        } else {
          sum.add_squares(direction);
        }
      });
  if (stage == Stage::kNeurons) return equilibrate(team, x, matrix.transposed);
  if (stage != Stage::kEf21) return total;

  const T mean_error = T(total / double(x.rows * x.cols));
  return sweep<T>(team, x.rows, x.cols,
                  [=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
                    const Vec<T> target = load(x.at(row, col), count);
                    const Vec<T> moved =
                        entries.estimate(row * entries.stride + col, count, target, mean_error);
                    store(x.at(row, col), moved, count);
                    sum.add_squares(moved);
                  });
}

// Moves the parameter along after(x).
template <class T>
void apply_matrix(Team& team, const Matrix& matrix, const Settings& settings, View<T> x) {
  const Entries<T> entries(matrix, settings);
  const Stage stage = settings.method.after;
  if (stage != Stage::kNeurons) x = joined(x, matrix.stride);
  const bool downlink = settings.method.downlink;
  const auto mean = [&](const auto& visit) {
    return T(sweep<T>(team, x.rows, x.cols, visit) / double(x.rows * x.cols));
  };

  T mean_error = 0;
  if (stage == Stage::kEf21) {
    mean_error = mean([=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
      const T* estimator = entries.estimator + row * entries.stride + col;
      sum.add_magnitudes(load(x.at(row, col), count) - load(estimator, count));
    });
  }
  std::vector<T> factors;
  if (stage == Stage::kNeurons) factors = neuron_factors(team, x, matrix, settings);
  const LineFactors<T> neurons{factors.data(), neurons_are_rows(matrix)};

  const T mean_gap = mean([=](int64_t row, int64_t col, int count, Wide<T>& sum) RG_LAMBDA {
    const int64_t at = row * entries.stride + col;
    Vec<T> direction = load(x.at(row, col), count);
    if (stage == Stage::kSign) direction = sign(direction);
    if (stage == Stage::kEf21) direction = entries.estimate(at, count, direction, mean_error);
    if (stage == Stage::kNeurons) direction *= neurons.at(row, col, count);
    if (downlink) {
      sum.add_magnitudes(entries.move_exact(at, count, direction));
    } else {
      entries.move(at, count, direction);
    }
  });
  if (downlink) {
    sweep<T>(team, x.rows, x.cols, [=](int64_t row, int64_t col, int count, Wide<T>&) RG_LAMBDA {
      entries.follow_exact(row * entries.stride + col, count, mean_gap);
    });
  }
}

// Where no stage needs more than its own entry, the step is one pass with no scratch.
bool is_entrywise(const Method& method) {
  return !method.polar && !method.downlink && method.before == Stage::kNone &&
         method.after == Stage::kSign;
}

template <class T>
void step_entrywise(Team& team, const Matrix& matrix, const Settings& settings) {
  const Entries<T> entries(matrix, settings);
  const int64_t rows = matrix.stride == matrix.cols ? 1 : matrix.rows;
  sweep<T>(team, rows, matrix.rows * matrix.cols / rows,
           [=](int64_t row, int64_t col, int count, Wide<T>&) RG_LAMBDA {
             const int64_t at = row * entries.stride + col;
             entries.move(at, count, sign(entries.advance(at, count)));
           });
}

// Calls stage(team, matrix, view of its direction) for each matrix.
template <class Function>
void for_each_direction(Kernels::Matrices matrices, int threads, const Function& stage) {
  std::vector<Job> jobs;
  for (const Matrix& matrix : matrices) jobs.push_back(sweep_job(matrix.rows * matrix.cols));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena) {
    const Matrix& matrix = matrices[index];
    with_compute_type(matrix.param.dtype, [&](auto zero) {
      auto* data = static_cast<decltype(zero)*>(matrix.direction.data);
      stage(team, matrix, View<decltype(zero)>{data, matrix.rows, matrix.cols, matrix.stride});
    });
  });
}

}  // namespace

void prepare(Kernels::Matrices matrices, const Settings& settings, int threads) {
  for_each_direction(matrices, threads, [&](Team& team, const Matrix& matrix, auto direction) {
    prepare_matrix(team, matrix, settings, direction);
  });
}

void apply(Kernels::Matrices matrices, const Settings& settings, int threads) {
  for_each_direction(matrices, threads, [&](Team& team, const Matrix& matrix, auto direction) {
    apply_matrix(team, matrix, settings, direction);
  });
}

// With polar, this takes no float64: Python runs those stages apart.
void step(Kernels::Matrices matrices, const Settings& settings, const Iteration& iteration,
          int threads) {
  if (is_entrywise(settings.method)) {
    return for_each_direction(matrices, threads, [&](Team& team, const Matrix& matrix, auto none) {
      step_entrywise<std::remove_pointer_t<decltype(none.data)>>(team, matrix, settings);
    });
  }
  std::vector<Job> jobs;
  for (const Matrix& matrix : matrices) jobs.push_back(polar_job(matrix.rows, matrix.cols));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena arena) {
    const Matrix& matrix = matrices[index];
    const View<float> x = take_iterate(arena, matrix.rows, matrix.cols);
    const double energy = prepare_matrix(team, matrix, settings, x);
    if (settings.method.polar) polar_in_place(team, arena, x, energy, iteration);
    apply_matrix(team, matrix, settings, x);
  });
}

}  // namespace rg::RG_ISA

// The trace-log correction of a layer as one job: Gram matrix, eigenvectors, normal, projection.
//
// With X the tall form of W and (lambda_i, v_i) the retained eigenpairs of X^T X, the normal is
// X V diag(gain) V^T - radial X.
#include <cfloat>
#include <cmath>

#include "cpu/kernels.h"
#include "cpu/kernels/trace_log_eigen.h"
#include "cpu/kernels/trace_log_product.h"

namespace rg::RG_ISA {
namespace {

using namespace rg::trace_log;

// Within this range of the mean eigenvalue, no float32 square or inverse below goes out of range.
constexpr double kLeastMean = 1e-12, kMostMean = 1e12;
// X v_i loses a digit for each two by which lambda_i is below the mean.
constexpr double kLeastOverMean = 1e-6;
// The least share of |G|^2 that may be left once the radial term has cancelled the rest.
constexpr double kLeastUncancelled = 1e-3;
// The largest estimated error of a float32 normal that is accepted; 1e-3 is promised.
constexpr double kFloatError = 1e-4;
// A relative gap narrower than this is no gap: float32 weights do not determine such a subspace.
constexpr double kNarrowestGap = 1e-4;
// The eigenvectors on each side of the rank whose errors are measured.
constexpr int64_t kMeasured = 16;

enum class Verdict { kAccurate, kNeedsFloat64, kDeclined };

// A layer's tall form.
struct Shape {
  int64_t height, width, rank;
  Lines rows, columns;

  explicit Shape(const Layer& layer)
      : height(std::max(layer.rows, layer.cols)),
        width(std::min(layer.rows, layer.cols)),
        rank(layer.rank),
        rows{layer.before, height, layer.cols, layer.rows >= layer.cols},
        columns{layer.before, width, layer.cols, !rows.are_rows} {}
};

// What the normal needs of the spectrum. C is the layer's compute type.
template <class C>
struct Basis {
  View<C> vectors;  // as rows
  double* gains;
  double radial = 0;

  Basis(const Shape& shape, Arena& arena)
      : vectors{arena.take<C>(shape.rank * shape.width), shape.rank, shape.width, shape.width},
        gains(arena.take<double>(shape.rank)) {}
};

// The relative error of the normal, to first order. A perturbation e between two eigenvectors mixes
// them by e over their gap, which matters across the rank, and moves an eigenvalue by e.
//
// The Gram matrix and the reflections are off by about eps times the RMS eigenvalue. LAPACK drops
// terms of up to 4 eps times the largest, but seldom where they matter, so its share is measured.
template <class T>
double float_error(Eigenproblem<T>& problem, int64_t size, int64_t rank) {
  const T* values = problem.values();
  const int64_t first = size - rank;
  const double least = values[first];
  double squares = 0, weight = 0;  // the last retained vector has 1 / weight of |G|^2
  for (int64_t i = 0; i < size; ++i) squares += double(values[i]) * values[i];
  for (int64_t i = first; i < size; ++i) weight += least / values[i];
  const auto gap = [&](int64_t i, int64_t j) {
    return std::max<double>(values[i] - (j < 0 ? 0 : values[j]), kNarrowestGap * least);
  };
  const double rounding = FLT_EPSILON * std::sqrt(squares / size) *
                          (1 / (gap(first, first - 1) * std::sqrt(weight)) + 1 / least);

  const int64_t above = std::min(rank, kMeasured), below = std::min(first, kMeasured);
  double measured_sq = 0;
  for (int64_t i = first; i < first + above; ++i) {
    T overlaps[kMeasured];
    measured_sq +=
        std::pow(problem.residual(i, first - below, below, overlaps) / values[i], 2) / above;
    for (int64_t j = 0; j < below; ++j) {
      measured_sq += 2 * std::pow(overlaps[j] / gap(i, first - below + j), 2) / weight;
    }
  }
  return std::sqrt(rounding * rounding + measured_sq);
}

// Finds the basis and the record's geometry with an eigenproblem in T.
template <class T>
struct SpectrumStage {
  Eigenproblem<T> problem;
  T* panels;

  SpectrumStage(const Shape& shape, Arena& arena)
      : problem(shape.width, arena), panels(arena.take<T>(product_scratch(shape.width, 0))) {}

  template <class C>
  Verdict run(Team& team, const Shape& shape, const Rule& rule, const Lapack& lapack,
              Basis<C>& basis, Record& record) {
    const int64_t size = shape.width, rank = shape.rank;
    lower_gram(team, problem.matrix(), shape.columns, shape.height, panels);
    double energy = 0;
    for (int64_t i = 0; i < size; ++i) energy += *problem.matrix().at(i, i);
    const double mean = energy / size;
    if (!(mean > kLeastMean && mean < kMostMean) || !problem.solve(team, lapack)) {
      return Verdict::kDeclined;
    }
    const T* retained = problem.values() + size - rank;
    if (!(retained[0] > kLeastOverMean * mean)) return Verdict::kDeclined;

    record.smallest = std::sqrt(double(retained[0]));
    record.largest = std::sqrt(double(retained[rank - 1]));
    basis.radial = rule.normalized ? 2 / energy : 0;
    double logs = 0, raw_sq = 0, overlap = 0;  // of the normal without its radial term
    for (int64_t i = 0; i < rank; ++i) {
      const double value = retained[i], floored = std::max(value, rule.ridge * retained[rank - 1]);
      const double gain = basis.gains[i] = 2 / (rank * std::sqrt(value * floored));
      logs += std::log(floored);
      raw_sq += gain * gain * value;
      overlap += gain * value;
    }
    record.coordinate = logs / rank - std::log(rule.normalized ? mean : shape.height);
    const double uncancelled = 1 + basis.radial * (basis.radial * energy - 2 * overlap) / raw_sq;
    if (!(uncancelled > kLeastUncancelled)) return Verdict::kDeclined;
    if (std::is_same_v<T, float> &&
        float_error(problem, size, rank) > kFloatError * std::sqrt(uncancelled)) {
      return Verdict::kNeedsFloat64;
    }

    const View<T> vectors = problem.leading_vectors(team, rank);
    for (int64_t i = 0; i < rank; ++i) std::copy_n(vectors.at(i, 0), size, basis.vectors.at(i, 0));
    return Verdict::kAccurate;
  }
};

// Writes the normal, to scratch if the layer has no room for it.
template <class C>
struct NormalStage {
  View<C> images, normal;  // X V, and G as W is stored
  C* panels;

  NormalStage(const Layer& layer, const Shape& shape, Arena& arena)
      : images{arena.take<C>(shape.height * shape.rank), shape.height, shape.rank, shape.rank},
        normal{static_cast<C*>(layer.normal.data), layer.rows, layer.cols, layer.cols},
        panels(arena.take<C>(product_scratch(shape.height, shape.width))) {
    if (!normal.data) normal.data = arena.take<C>(layer.rows * layer.cols);
  }

  void run(Team& team, const Layer& layer, const Shape& shape, const Basis<C>& basis) const {
    const Array vectors = array_of(basis.vectors.data);
    const Lines each_vector{vectors, shape.rank, shape.width, true};
    multiply_lines(team, images, shape.rows, each_vector, shape.width, panels);
    for (int64_t i = 0; i < shape.rank; ++i) {
      const C gain = C(basis.gains[i]);
      for (C *at = basis.vectors.at(i, 0), *end = at + shape.width; at < end; ++at) *at *= gain;
    }
    Lines left{array_of(images.data), shape.height, shape.rank, true};
    Lines right{vectors, shape.width, shape.width, false};
    if (!shape.rows.are_rows) std::swap(left, right);
    multiply_lines(team, normal, left, right, shape.rank, panels);
  }
};

// Projects along the layer's normal less `radial` times W, which need not be stored.
template <class C>
void project(Team& team, const Layer& layer, const Rule& rule, C radial) {
  const int64_t size = layer.rows * layer.cols;
  const Array before = layer.before, param = layer.param;
  const C* normal = static_cast<const C*>(layer.normal.data);

  std::vector<Sums<double>> parts(ceil_div(size, kSweepTask));
  team.parallel_for(parts.size(), [&](int64_t task) {
    Sums<Doubles> sums{};
    const int64_t last = std::min(size, (task + 1) * kSweepTask);
    for_each_vector<C>(task * kSweepTask, last, [&](int64_t at, int count) RG_LAMBDA {
      const Vec<C> weight = load<C>(before, at, count);
      const Wide<C> g(load(normal + at, count) - radial * weight), w(weight);
      const Wide<C> step(load<C>(param, at, count) - weight);
      RG_UNROLL for (int i = 0; i < Wide<C>::kParts; ++i) {
        sums.add(g.parts[i], w.parts[i], step.parts[i]);
      }
    });
    const auto total = [](Doubles x) RG_LAMBDA { return Wide<double>(x).total(); };
    parts[task] = {total(sums.drift), total(sums.normal_sq), total(sums.radial),
                   total(sums.step_sq)};
  });
  Sums<double>& sums = layer.record->sums = {};
  for (const Sums<double>& part : parts) {
    sums.drift += part.drift, sums.normal_sq += part.normal_sq;
    sums.radial += part.radial, sums.step_sq += part.step_sq;
  }
  decide(*layer.record, rule);
  if (layer.record->factor == 0) return;

  const C factor = C(layer.record->factor);
  const ParameterWriter writer{param, layer.key, 0};
  sweep<C>(team, 1, size, [=](int64_t, int64_t at, int count, Wide<C>&) RG_LAMBDA {
    const Vec<C> g = load(normal + at, count) - radial * load<C>(before, at, count);
    writer.write<C>(at, corrected(load<C>(param, at, count), g, factor), count);
  });
}

// The stages take turns in the scratch that follows the basis.
template <class C>
int64_t scratch_for(const Layer& layer) {
  const Shape shape(layer);
  Arena first;
  Basis<C>(shape, first);
  Arena second = first;
  SpectrumStage<double>(shape, first);
  NormalStage<C>(layer, shape, second);
  return std::max(first.used(), second.used());
}

template <class C>
bool run_layer(Team& team, Layer layer, const Rule& rule, const Lapack& lapack, Arena arena) {
  const Shape shape(layer);
  Basis<C> basis(shape, arena);
  const auto attempt = [&](auto zero) {
    Arena rest = arena;
    SpectrumStage<decltype(zero)> stage(shape, rest);
    return stage.run(team, shape, rule, lapack, basis, *layer.record);
  };
  Verdict verdict = attempt(C{});
  if (verdict == Verdict::kNeedsFloat64) verdict = attempt(double{});
  if (verdict != Verdict::kAccurate) return false;

  const NormalStage<C> stage(layer, shape, arena);
  stage.run(team, layer, shape, basis);
  const C radial = C(basis.radial);
  C* normal = stage.normal.data;
  if (layer.param.data) {
    layer.normal.data = normal;
    project(team, layer, rule, radial);
  } else {
    const Array before = layer.before;
    sweep<C>(team, 1, layer.rows * layer.cols,
             [=](int64_t, int64_t at, int count, Wide<C>&) RG_LAMBDA {
               const Vec<C> g = load(normal + at, count) - radial * load<C>(before, at, count);
               store(normal + at, g, count);
             });
  }
  return true;
}

}  // namespace

std::vector<int> trace_log_run(Kernels::Layers layers, const Rule& rule, const Lapack& lapack,
                               int threads) {
  std::vector<Job> jobs;
  for (const Layer& layer : layers) {
    const Shape shape(layer);
    const double work = shape.width * (shape.height + 3.0 * shape.width) * (shape.width + 512) / 32;
    with_compute_type(layer.before.dtype, [&](auto zero) {
      jobs.push_back({scratch_for<decltype(zero)>(layer), work});
    });
  }
  std::vector<int> done(layers.size());
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena arena) {
    with_compute_type(layers[index].before.dtype, [&](auto zero) {
      done[index] = run_layer<decltype(zero)>(team, layers[index], rule, lapack, arena);
    });
  });
  return done;
}

void trace_log_project(Kernels::Layers layers, const Rule& rule, int threads) {
  std::vector<Job> jobs;
  for (const Layer& layer : layers) jobs.push_back(sweep_job(layer.rows * layer.cols));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena) {
    with_compute_type(layers[index].before.dtype,
                      [&](auto zero) { project(team, layers[index], rule, zero); });
  });
}

}  // namespace rg::RG_ISA

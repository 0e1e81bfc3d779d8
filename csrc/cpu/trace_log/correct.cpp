// The trace-log correction of a layer as one job: Gram matrix, eigenvectors, normal, projection.
//
// With X the tall form of W and (lambda_i, v_i) the retained eigenpairs of X^T X, the normal is
// X V diag(gain) V^T - radial X.
#include "cpu/kernels.h"
#include "cpu/trace_log/float_product.h"
#include "cpu/trace_log/spectrum.h"

namespace rg::RG_ISA {
namespace {

using namespace rg::trace_log;

// Writes the normal, to scratch if the layer has no room for it.
template <class C>
struct NormalStage {
  View<C> images, normal;  // X V, and G as W is stored
  C* panels;

  NormalStage(const Layer& layer, const TallForm& shape, Arena& arena)
      : images{arena.take<C>(shape.height * shape.rank), shape.height, shape.rank, shape.rank},
        normal{static_cast<C*>(layer.normal.data), layer.rows, layer.cols, layer.cols},
        panels(arena.take<C>(product_scratch(shape.height, shape.width))) {
    if (!normal.data) normal.data = arena.take<C>(layer.rows * layer.cols);
  }

  void run(Team& team, const Layer& layer, const TallForm& shape, const Basis<C>& basis) const {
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
void project(Team& team, const Layer& layer, const Correction& rule, C radial) {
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
  const TallForm shape(layer);
  Arena first;
  Basis<C>(shape, first);
  Arena second = first;
  SpectrumStage<double>(shape, first);
  NormalStage<C>(layer, shape, second);
  return std::max(first.used(), second.used());
}

template <class C>
bool run_layer(Team& team, Layer layer, const Correction& rule, const Lapack& lapack, Arena arena) {
  const TallForm shape(layer);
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

std::vector<int> trace_log_run(Kernels::Layers layers, const Correction& rule, const Lapack& lapack,
                               int threads) {
  std::vector<Job> jobs;
  for (const Layer& layer : layers) {
    const TallForm shape(layer);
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

void trace_log_project(Kernels::Layers layers, const Correction& rule, int threads) {
  std::vector<Job> jobs;
  for (const Layer& layer : layers) jobs.push_back(sweep_job(layer.rows * layer.cols));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena) {
    with_compute_type(layers[index].before.dtype,
                      [&](auto zero) { project(team, layers[index], rule, zero); });
  });
}

}  // namespace rg::RG_ISA

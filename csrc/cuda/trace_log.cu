// The trace-log reductions and the projection.
#include "cuda/sweep.cuh"

namespace rg::gpu {
namespace {

using trace_log::Sums;
constexpr int kSums = sizeof(Sums<double>) / sizeof(double);

// Its scratch holds each block's part of the first sum, then of the second, and so on.
struct Projection {
  trace_log::Layer layer;
  double* scratch;

  RG_INLINE Shape shape() const { return {1, layer.rows * layer.cols}; }
  DType dtype() const { return layer.param.dtype; }

  RG_INLINE int blocks() const { return sweep_blocks(1, layer.rows * layer.cols); }
  RG_INLINE double* parts(int sum) const { return scratch + sum * blocks(); }
};

template <class T>
struct Reduce : Sweep {
  RG_DEVICE void operator()(const Projection& projection, Block block) const {
    const trace_log::Layer& layer = projection.layer;
    Sums<double> sums{};
    sweep(projection.shape(), block, [&](Span span) {
      const Octet<T> normal = load<T>(layer.normal, span.col, span.count);
      const Octet<T> before = load<T>(layer.before, span.col, span.count);
      const Octet<T> step = load<T>(layer.param, span.col, span.count) - before;
      RG_EACH_LANE(i) sums.add(normal[i], before[i], step[i]);
    });
    post(projection.parts(0), block, sums.drift);
    post(projection.parts(1), block, sums.normal_sq);
    post(projection.parts(2), block, sums.radial);
    post(projection.parts(3), block, sums.step_sq);
  }
};

struct Decide {
  trace_log::Correction rule;

  static int blocks(const Projection&) { return 1; }

  RG_DEVICE void operator()(const Projection& projection, Block) const {
    const auto sum = [&](int which) { return total(projection.parts(which), projection.blocks()); };
    const Sums<double> sums{sum(0), sum(1), sum(2), sum(3)};
    if (threadIdx.x == 0) {
      projection.layer.record->sums = sums;
      trace_log::decide(*projection.layer.record, rule);
    }
  }
};

template <class T>
struct Correct : Sweep {
  RG_DEVICE void operator()(const Projection& projection, Block block) const {
    const trace_log::Layer& layer = projection.layer;
    const T factor = T(layer.record->factor);
    if (factor == 0) return;
    sweep(projection.shape(), block, [&](Span span) {
      const Octet<T> normal = load<T>(layer.normal, span.col, span.count);
      Octet<T> octet = load<T>(layer.param, span.col, span.count);
      RG_EACH_LANE(i) octet[i] = trace_log::corrected(octet[i], normal[i], factor);
      store_parameter(layer.param, span.col, octet, span.count, layer.key, 0);
    });
  }
};

}  // namespace

void trace_log_project(const Queue& queue, const std::vector<trace_log::Layer>& layers,
                       const trace_log::Correction& rule) {
  std::vector<Projection> all = with_no_scratch<Projection>(layers);
  give_scratch(queue, all, [](const Projection& each) { return kSums * each.blocks(); });
  by_compute_type(all, [&](auto zero, const auto& projections) {
    launch(queue, projections, Reduce<decltype(zero)>{});
    launch(queue, projections, Decide{rule});
    launch(queue, projections, Correct<decltype(zero)>{});
  });
}

}  // namespace rg::gpu

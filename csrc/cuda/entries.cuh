// What the passes of a step do to an octet of one matrix.
#pragma once

#include "cuda/sweep.cuh"

namespace rg::gpu {

// A matrix in a step. Its scratch holds two sums for each block, then a value for each of any
// lines.
struct Work {
  Matrix matrix;
  int64_t direction_stride;
  float* owed;
  int blocks;  // that sweep it
  double* scratch;

  RG_INLINE Shape shape() const { return {matrix.rows, matrix.cols}; }
  DType dtype() const { return matrix.param.dtype; }

  RG_INLINE Strided view(Array array) const {
    return {array, matrix.rows, matrix.cols, matrix.stride};
  }
  RG_INLINE Strided direction() const {
    return {matrix.direction, matrix.rows, matrix.cols, direction_stride};
  }

  // A pass may read the first sums while it posts the second.
  RG_INLINE double* first_sums() const { return scratch; }
  RG_INLINE double* second_sums() const { return scratch + blocks; }
  RG_INLINE double* lines() const { return scratch + 2 * blocks; }
};

inline std::vector<Work> plan_work(const Queue& queue, Matrices matrices, Iterates directions,
                                   Stage stage) {
  std::vector<Work> works;
  for (size_t i = 0; i < matrices.size(); ++i) {
    works.push_back({matrices[i], directions[i].matrix.stride, directions[i].owed,
                     sweep_blocks(matrices[i].rows, matrices[i].cols)});
    works.back().matrix.direction = directions[i].matrix.array;
  }
  give_scratch(queue, works, [=](const Work& work) {
    const int64_t lines = std::max(work.matrix.rows, work.matrix.cols);
    return 2 * work.blocks + (stage == Stage::kNeurons ? lines : 0);
  });
  return works;
}

// A copy into or out of polar's workspace.
struct Transfer {
  Strided source, target;
  float* owed;
  double* scratch;

  RG_INLINE Shape shape() const { return {source.rows, source.cols}; }
};

template <class T>
struct Momentum {
  const Work& work;
  const MomentumRule<T> rule;

  RG_DEVICE Momentum(const Work& work, const Settings& settings) : work(work), rule(settings) {}

  // Returns M. The buffer moves only with `commit`.
  RG_DEVICE Octet<T> advance(Span span, bool commit) const {
    const Matrix& matrix = work.matrix;
    const Fetched<T> grads(work.view(matrix.grad), span);
    if (!matrix.momentum.data) return grads.values();
    const Fetched<T> buffers(work.view(matrix.momentum), span);
    Octet<T> octet = grads.values(), buffer = buffers.values();
    if (rule.coupled_decay != 0) {
      const Octet<T> weight = load<T>(work.view(matrix.param), span);
      const Octet<T> gap =
          matrix.residual.data ? load<T>(work.view(matrix.residual), span) : Octet<T>{};
      RG_EACH_LANE(i) octet[i] += rule.coupled_decay * (weight[i] + gap[i]);
    }
    RG_EACH_LANE(i) octet[i] = rule.advance(buffer[i], octet[i]);
    if (commit) store(work.view(matrix.momentum), span, buffer);
    return octet;
  }
};

template <class T>
struct Weights {
  const Work& work;
  const uint32_t key;

  // The step count is read here, on the device, so that a replayed graph draws new bits.
  RG_DEVICE Weights(const Work& work, const Settings& settings)
      : work(work),
        key(work.matrix.step ? stream_key(settings.seed, work.matrix.index, *work.matrix.step)
                             : 0) {}

  RG_DEVICE Fetched<T> fetch(Span span) const { return {work.view(work.matrix.param), span}; }

  // Returns the values as they were stored.
  RG_DEVICE Octet<T> write(Span span, Octet<T> octet) const {
    const Matrix& matrix = work.matrix;
    const int64_t at = span.row * matrix.stride + span.col;
    return store_parameter(matrix.param, at, octet, span.count, key, matrix.position);
  }
};

}  // namespace rg::gpu

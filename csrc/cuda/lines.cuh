// NorMuon's stages scale a matrix line by line. A line is a stored row or a stored column.
#pragma once

#include "common/neurons.h"
#include "cuda/entries.cuh"

namespace rg::gpu {

struct LineValues {
  double* values;
  int64_t count;
  bool are_rows;

  RG_INLINE LineValues(const Work& work, bool are_rows)
      : values(work.lines()),
        count(are_rows ? work.matrix.rows : work.matrix.cols),
        are_rows(are_rows) {}

  // Multiplies each entry by its line's value, which may be beyond the range of a float.
  template <class T>
  RG_DEVICE Octet<T> scale(Span span, Octet<T> octet) const {
    RG_EACH_LANE(i) {
      if (i < span.count) octet[i] = T(octet[i] * values[are_rows ? span.row : span.col + i]);
    }
    return octet;
  }
};

// Writes each line's sum of squares. `Source` has lines(work) and reader(work), a function of a
// span.
template <class Source>
struct LineEnergies {
  // A block takes a row to a warp, or a band of columns that is one cache line of floats wide.
  static constexpr int kBand = 32, kOctetsAcross = kBand / kOctet, kDown = kThreads / kOctetsAcross;

  Source source;

  static int blocks(const Work& work) {
    const LineValues lines = Source::lines(work);
    return int(std::min(kMaxBlocks, ceil_div(lines.count, lines.are_rows ? kWarps : kBand)));
  }

  RG_DEVICE void operator()(const Work& work, Block block) const {
    const LineValues lines = Source::lines(work);
    const auto read = source.reader(work);
    if (lines.are_rows) {
      of_rows(work.shape(), block, read, lines.values);
    } else {
      of_columns(work.shape(), block, read, lines.values);
    }
  }

  template <class Read>
  static RG_DEVICE void of_rows(Shape shape, Block block, const Read& read, double* energies) {
    const int lane = threadIdx.x % kWarp, warp = block.index * kWarps + threadIdx.x / kWarp;
    for (int64_t row = warp; row < shape.rows; row += block.count * kWarps) {
      double sum = 0;
      for (int64_t col = lane * kOctet; col < shape.cols; col += kWarp * kOctet) {
        sum += sum_of_squares(read(span_at(row, col, shape.cols)));
      }
      sum = warp_sum(sum);
      if (lane == 0) energies[row] = sum;
    }
  }

  template <class Read>
  static RG_DEVICE void of_columns(Shape shape, Block block, const Read& read, double* energies) {
    __shared__ double parts[kDown][kBand];
    const int top = threadIdx.x / kOctetsAcross, across = threadIdx.x % kOctetsAcross * kOctet;
    for (int64_t left = block.index * kBand; left < shape.cols; left += block.count * kBand) {
      Octet<double> sums{};
      for (int64_t row = top; row < shape.rows && left + across < shape.cols; row += kDown) {
        const auto octet = read(span_at(row, left + across, shape.cols));
        RG_EACH_LANE(i) sums[i] += double(octet[i]) * double(octet[i]);
      }
      RG_EACH_LANE(i) parts[top][across + i] = sums[i];
      __syncthreads();
      if (threadIdx.x < kBand && left + threadIdx.x < shape.cols) {
        double sum = 0;
        for (int part = 0; part < kDown; ++part) sum += parts[part][threadIdx.x];
        energies[left + threadIdx.x] = sum;
      }
      __syncthreads();
    }
  }
};

}  // namespace rg::gpu

// Newton-Schulz in the Gram form (Dao AI Lab, 2026). With R = X X^T on the shorter side, a step is
// H = a + bR + cR^2, Q <- QH, R <- HRH; after a run of steps, X <- QX. All but that last product
// are small and symmetric. A run of one step is the plain iteration.
#include "cpu/kernels/polar.h"

#include <cmath>

#include "cpu/kernels/product.h"
#include "cpu/kernels/thin.h"

namespace rg::RG_ISA {
namespace {

// An odd number of cache lines, so that a column does not fall in one cache set.
int64_t padded_stride(int64_t cols) { return round_up(cols, 16) | 16; }

View<float> take_padded(Arena& arena, int64_t rows, int64_t cols) {
  const int64_t stride = padded_stride(cols);
  return {arena.take<float>(round_up(rows, kLanes) * stride), rows, cols, stride};
}

void clear_padding(View<float> x) {
  const int64_t width = round_up(x.cols, kLanes);
  for (int64_t row = 0; row < x.rows && x.cols < width; ++row) {
    store(x.at(row, x.cols), Floats{}, int(width - x.cols));
  }
  std::fill(x.at(x.rows, 0), x.at(round_up(x.rows, kLanes), 0), 0.0f);
}

// The diagonal is kept apart, in float32: it is often far larger than the rest of its row, and
// would take most of int16's range.
struct Symmetric {
  View<float> rest;
  float* diagonal;
  Packed packed;

  Symmetric(Arena& arena, int64_t size)
      : rest(take_padded(arena, size, size)),
        diagonal(arena.take<float>(round_up(size, kLanes))),
        packed{nullptr, size, size} {
    packed.memory = arena.take<uint32_t>(packed.words());
  }

  // After a product has filled `rest`: moves its diagonal out, plus extra(i), and packs it.
  template <class Extra>
  void finish(Team& team, const Extra& extra) {
    for (int64_t i = 0; i < rest.rows; ++i)
      diagonal[i] = std::exchange(*rest.at(i, i), 0) + extra(i);
    std::fill(diagonal + rest.rows, diagonal + round_up(rest.rows, kLanes), 0.0f);
    for (int64_t i = rest.rows; i < round_up(rest.rows, kLanes); ++i) {
      std::fill_n(rest.at(i, 0), round_up(rest.rows, kLanes), 0.0f);
    }
    pack(team, rest, Lines::kSymmetric, packed);
  }

  // this = alpha x y + beta y + gamma, for x and y that commute. Either may be this.
  void assign(Team& team, const Symmetric& x, const Symmetric& y, float alpha = 1, float beta = 0,
              float gamma = 0) {
    multiply(team, {rest,
                    x.packed,
                    y.packed,
                    alpha,
                    true,
                    {y.rest.data, x.diagonal, beta},
                    {x.rest.data, y.diagonal}});
    finish(team, [&](int64_t i) { return (alpha * x.diagonal[i] + beta) * y.diagonal[i] + gamma; });
  }
};

class GramIteration {
 public:
  GramIteration(Arena& arena, View<float> x)
      : x_(x),
        wide_(x.rows <= x.cols),
        size_(std::min(x.rows, x.cols)),
        length_(std::max(x.rows, x.cols)),
        slab_(slab_length(size_, length_)),
        r_(arena, size_),
        h_(arena, size_),
        q_(is_oblong() ? Symmetric(arena, size_) : h_),
        slab_memory_(arena.take<uint32_t>(slab_words())) {}

  // `scale` is a factor of x that has not been applied yet.
  void run(Team& team, const std::vector<Run>& runs, float scale) {
    clear_padding(x_);
    for (const Run& run : runs) {
      const size_t length = is_oblong() ? run.size() : 1;
      for (size_t first = 0; first < run.size(); first += length, scale = 1) {
        form_gram(team, scale * scale);
        form_factor(team, &run[first], length);
        apply_factor(team, scale);
      }
    }
  }

 private:
  // X is packed a slab at a time, so that the packed copy is small and still in cache when used.
  static int64_t slab_length(int64_t size, int64_t length) {
    const int64_t most = kMaxDepth * std::max<int64_t>(1, 256 / size);
    return round_up(ceil_div(length, ceil_div(length, most)), 2 * kLanes);
  }

  // Enough for either way of packing any slab: a short one can have longer chunks.
  int64_t slab_words() const {
    const int64_t spare = 2 * kLanes * Packed::chunks_of(slab_);
    return std::max(round_up(size_, kLanes) * (slab_ + spare) / 2,
                    Packed{nullptr, slab_, size_}.words());
  }

  // Near square, a longer run saves no arithmetic.
  bool is_oblong() const { return 8 * length_ > 9 * size_; }

  View<float> slab_at(int64_t first) const {
    const int64_t length = std::min(slab_, length_ - first);
    return wide_ ? x_.block(0, first, size_, length) : x_.block(first, 0, length, size_);
  }

  void form_gram(Team& team, float alpha) {
    for (int64_t first = 0; first < length_; first += slab_) {
      const View<float> slab = slab_at(first);
      const Packed lines{slab_memory_, size_, wide_ ? slab.cols : slab.rows};
      pack(team, slab, wide_ ? Lines::kRows : Lines::kColumns, lines);
      const Addend so_far{first ? r_.rest.data : nullptr, nullptr, 1};
      multiply(team, {r_.rest, lines, lines, alpha, true, so_far});
    }
    r_.finish(team, [](int64_t) { return 0.0f; });
  }

  void form_factor(Team& team, const Step* steps, size_t count) {
    for (size_t step = 0; step < count; ++step) {
      const auto [a, b, c] = steps[step];
      Symmetric& factor = step == 0 ? q_ : h_;
      factor.assign(team, r_, r_, float(c), float(b), float(a));
      if (step > 0) q_.assign(team, q_, factor);
      if (step + 1 < count) {
        r_.assign(team, r_, factor);
        r_.assign(team, factor, r_);
      }
    }
  }

  void apply_factor(Team& team, float alpha) {
    for (int64_t first = 0; first < length_; first += slab_) {
      const View<float> slab = slab_at(first);
      const Packed lines{slab_memory_, wide_ ? slab.cols : slab.rows, size_};
      pack(team, slab, wide_ ? Lines::kColumns : Lines::kRows, lines);
      const Addend diagonal{slab.data, q_.diagonal};
      multiply(team, wide_ ? Product{slab, q_.packed, lines, alpha, false, diagonal}
                           : Product{slab, lines, q_.packed, alpha, false, {}, diagonal});
    }
  }

  View<float> x_;
  bool wide_;
  int64_t size_, length_, slab_;
  Symmetric r_, h_, q_;
  uint32_t* slab_memory_;
};

bool is_thin(int64_t rows, int64_t cols) { return std::min(rows, cols) <= kMaxThin; }

}  // namespace

View<float> take_iterate(Arena& arena, int64_t rows, int64_t cols) {
  if (is_thin(rows, cols)) return {arena.take<float>(rows * cols), rows, cols, cols};
  return take_padded(arena, rows, cols);
}

Job polar_job(int64_t rows, int64_t cols) {
  Arena sizes;
  const View<float> x = take_iterate(sizes, rows, cols);
  if (is_thin(rows, cols)) return {sizes.used(), 8.0 * rows * cols};
  GramIteration(sizes, x);
  const double size = double(std::min(rows, cols));
  return {sizes.used(), (double(rows) * cols + 2 * size * size) * (4 + size / 32), 40};
}

void polar_in_place(Team& team, Arena arena, View<float> x, double energy,
                    const Iteration& iteration) {
  const bool thin = is_thin(x.rows, x.cols);
  const std::vector<Run>& runs = thin ? iteration.float64_runs : iteration.int16_runs;
  const double norm = std::sqrt(energy);
  const double divisor = std::max(norm, iteration.eps) * iteration.margin;
  double scale = !std::isfinite(norm) ? NAN : norm > 0 ? 1 / divisor : 1;
  // The scale rides on the first products, unless the squares of x would leave float32's range.
  if (runs.empty() || !(1e-6 < scale && scale < 1e6)) {
    const float root = float(std::sqrt(std::exchange(scale, 1)));  // the scale itself may not fit
    sweep<float>(team, x.rows, x.cols, [=](int64_t row, int64_t col, int count, auto&) RG_LAMBDA {
      store(x.at(row, col), load(x.at(row, col), count) * root * root, count);
    });
  }
  if (thin) return thin_polar(team, x, runs, scale);
  GramIteration(arena, x).run(team, runs, float(scale));
}

void polar(Kernels::Views sources, Kernels::Views targets, const Iteration& iteration,
           int threads) {
  std::vector<Job> jobs;
  for (const Strided& matrix : sources) jobs.push_back(polar_job(matrix.rows, matrix.cols));
  run_jobs(jobs, threads, [&](int64_t index, Team& team, Arena arena) {
    const Strided from = sources[index], to = targets[index];
    const View<float> x = take_iterate(arena, from.rows, from.cols);
    const View<float> in = joined(x, from.stride), out = joined(x, to.stride);
    const double energy = sweep<float>(
        team, in.rows, in.cols, [=](int64_t row, int64_t col, int count, auto& sum) RG_LAMBDA {
          const Floats entries = load<float>(from.array, row * from.stride + col, count);
          store(x.at(row, col), entries, count);
          sum.add_squares(entries);
        });
    polar_in_place(team, arena, x, energy, iteration);
    sweep<float>(
        team, out.rows, out.cols, [=](int64_t row, int64_t col, int count, auto&) RG_LAMBDA {
          store<float>(to.array, row * to.stride + col, load(x.at(row, col), count), count);
        });
  });
}

}  // namespace rg::RG_ISA

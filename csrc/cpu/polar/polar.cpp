// Newton-Schulz in the Gram form (Dao AI Lab, 2026). With R = X X^T on the shorter side, a step is
// H = a + bR + cR^2, Q <- QH, R <- HRH. A restart applies X <- QX and forms R anew; all other
// products are small and symmetric. rgkernels/core/plans.py decides where restarts go.
#include "cpu/polar/polar.h"

#include <cmath>

#include "cpu/polar/symmetric.h"
#include "cpu/polar/thin.h"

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

class GramIteration {
 public:
  GramIteration(Arena& arena, View<float> x)
      : x_(x),
        wide_(x.rows <= x.cols),
        size_(std::min(x.rows, x.cols)),
        length_(std::max(x.rows, x.cols)),
        slab_(slab_length(size_, length_)),
        kind_(plan_kind(x.rows, x.cols)),
        r_(arena, size_),
        h_(arena, size_),
        t_(arena, size_),
        q_(kind_ == kSquare ? h_ : Symmetric(arena, size_)),
        slab_memory_(arena.take<uint32_t>(slab_words())) {}

  // `scale` is a factor of x that has not been applied yet.
  void run(Team& team, const Iteration& iteration, float scale) {
    clear_padding(x_);
    for (Symmetric* matrix : {&r_, &h_, &t_, &q_}) matrix->clear_padding();
    for_each_slab([&](View<float> slab) { add_to_gram(team, slab, scale * scale); });
    r_.finish(team);
    const Symmetric* last = nullptr;  // the factor that R has not taken yet
    for (const Factor& factor : iteration.plans[kind_]) {
      if (last && factor.restart) {
        for_each_slab([&](View<float> slab) {
          apply_product(team, slab, scale);
          add_to_gram(team, slab, 1);
        });
        r_.finish(team);
        scale = 1;
        last = nullptr;
      } else if (last) {
        r_.assign(team, {1, r_, *last});
        r_.assign(team, {1, *last, r_});
      }
      Symmetric& h = last ? h_ : q_;
      factor.paired ? form_pair(team, factor.pair, h) : form_step(team, factor.step, h);
      if (last) q_.assign(team, {1, q_, h});
      last = &h;
    }
    for_each_slab([&](View<float> slab) { apply_product(team, slab, scale); });
  }

 private:
  // X is packed a slab at a time, so that the packed copy is small and still in cache when used.
  static int64_t slab_length(int64_t size, int64_t length) {
    const int64_t most = kMaxDepth * std::max<int64_t>(1, 256 / size);
    return round_up(ceil_div(length, ceil_div(length, most)), 2 * kLanes);
  }

  // Enough for either way of packing any slab: a short one can have longer chunks.
  int64_t slab_words() const {
    const int64_t spare = 3 * kLanes * Packed::chunks_of(slab_);
    return std::max(round_up(size_, kLanes) * (slab_ + spare) / 2,
                    Packed{nullptr, slab_, size_}.words());
  }

  template <class Visit>
  void for_each_slab(const Visit& visit) const {
    for (int64_t first = 0; first < length_; first += slab_) {
      const int64_t length = std::min(slab_, length_ - first);
      visit(wide_ ? x_.block(0, first, size_, length) : x_.block(first, 0, length, size_));
    }
  }

  void add_to_gram(Team& team, View<float> slab, float alpha) {
    const Packed lines{slab_memory_, size_, wide_ ? slab.cols : slab.rows};
    pack(team, slab, wide_ ? Along::kRows : Along::kColumns, lines);
    Product product{r_.rest, lines, lines, alpha};
    if (slab.data != x_.data) product.plain[0] = {r_.rest.data, 1};
    multiply(team, product);
  }

  void form_step(Team& team, const Step& step, Symmetric& h) {
    const auto [a, b, c] = step;
    h.assign(team, {c, r_, r_, {{r_, b}}, a});
  }

  // rgkernels/core/pairs.py has the formulas. U takes B's place, and V takes R's.
  void form_pair(Team& team, const Pair& pair, Symmetric& h) {
    const auto &b = pair.b, &u = pair.u, &v = pair.v;
    t_.assign(team, {1, r_, r_, {{r_, pair.t}}});
    h.assign(team, {b[0], t_, r_, {{t_, b[1]}, {r_, b[2]}}, b[3]});
    h.assign(team, {1, h, h, {{h, u[0], v[0]}, {t_, u[1], v[1]}, {r_, u[2], v[2]}}, u[3], v[3]},
             &r_);
    h.assign(team, {1, h, r_, {{t_, pair.p[0]}}, pair.p[1]});
  }

  void apply_product(Team& team, View<float> slab, float alpha) {
    const Packed lines{slab_memory_, wide_ ? slab.cols : slab.rows, size_};
    pack(team, slab, wide_ ? Along::kColumns : Along::kRows, lines);
    Product product{slab, wide_ ? q_.packed : lines, wide_ ? lines : q_.packed, alpha};
    (wide_ ? product.by_row : product.by_column) = {{slab.data}, q_.diagonal};
    multiply(team, product);
  }

  View<float> x_;
  bool wide_;
  int64_t size_, length_, slab_;
  PlanKind kind_;
  Symmetric r_, h_, t_, q_;
  uint32_t* slab_memory_;
};

bool is_thin(int64_t rows, int64_t cols) { return plan_kind(rows, cols) == kThin; }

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
  const bool no_steps = iteration.plans[kSquare].empty();
  const double norm = std::sqrt(energy);
  const double divisor = std::max(norm, iteration.eps) * iteration.margin;
  double scale = !std::isfinite(norm) ? NAN : norm > 0 ? 1 / divisor : 1;
  // The scale rides on the first products, unless the squares of x would leave float32's range.
  if (no_steps || !(1e-6 < scale && scale < 1e6)) {
    const float root = float(std::sqrt(std::exchange(scale, 1)));  // the scale itself may not fit
    sweep<float>(team, x.rows, x.cols, [=](int64_t row, int64_t col, int count, auto&) RG_LAMBDA {
      store(x.at(row, col), load(x.at(row, col), count) * root * root, count);
    });
  }
  if (no_steps) return;
  if (is_thin(x.rows, x.cols)) return thin_polar(team, x, iteration.plans[kThin], scale);
  GramIteration(arena, x).run(team, iteration, float(scale));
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
          prefetch_ahead(from.array, row * from.stride + col);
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

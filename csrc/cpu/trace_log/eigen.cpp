#include "cpu/trace_log/eigen.h"

#include <climits>
#include <cmath>

namespace rg::RG_ISA {
namespace {

// Rows that share the loads of one pass, and eigenvectors that do.
template <class T>
constexpr int kRows = std::min(4, kLanesOf<T>);
constexpr int kGroup = 8;
// A pass is shared only once the matrix has outgrown L2, and then among this many at most.
constexpr int64_t kPassTask = 1 << 18;
constexpr int64_t kMaxPassTasks = 16;

template <class T, int Lanes = kLanesOf<T>>
RG_INLINE T lane_sum(typename VectorOf<T, Lanes>::Type x) {
  if constexpr (Lanes == 2) {
    return x[0] + x[1];
  } else {
    typename VectorOf<T, Lanes / 2>::Type halves[2];
    std::memcpy(halves, &x, sizeof x);
    return lane_sum<T, Lanes / 2>(halves[0] + halves[1]);
  }
}

// A <- A - v w^T - w v^T
template <class T>
struct Update {
  T *v, *w;
};

// Applies `update` to some rows of the lower part of A, and adds their share of A x to y.
template <class T>
void update_and_multiply(View<T> a, int64_t top, int64_t bottom, Update<T> update, const T* x,
                         T* y) {
  constexpr int lanes = kLanesOf<T>, rows = kRows<T>;
  for (int64_t row = top; row < bottom; row += rows) {
    T v_row[rows], w_row[rows], x_row[rows];
    RG_UNROLL for (int i = 0; i < rows; ++i) {
      v_row[i] = update.v[row + i], w_row[i] = update.w[row + i], x_row[i] = x[row + i];
    }
    Vec<T> dots[rows] = {};
    // Returns what the mirror image of these entries adds to y.
    const auto visit = [&](int64_t col, Vec<T> mirrored) RG_LAMBDA {
      const Vec<T> v = load(update.v + col), w = load(update.w + col), x_col = load(x + col);
      RG_UNROLL for (int i = 0; i < rows; ++i) {
        const Vec<T> entry = load(a.at(row + i, col)) - v_row[i] * w - w_row[i] * v;
        store(a.at(row + i, col), entry);
        dots[i] += entry * x_col;
        mirrored += entry * x_row[i];
      }
      return mirrored;
    };
    const int64_t diagonal = row / lanes * lanes;
    for (int64_t col = 0; col < diagonal; col += lanes) store(y + col, visit(col, load(y + col)));
    visit(diagonal, Vec<T>{});  // a diagonal block is stored whole, so it has no mirror image
    RG_UNROLL for (int i = 0; i < rows; ++i) y[row + i] += lane_sum<T>(dots[i]);
  }
}

// Replaces `row` by v, so that I - tau v v^T turns the row into (0, ..., 0, beside). Returns tau.
template <class T>
T make_reflector(T* row, int64_t length, T& beside) {
  Wide<T> squares;
  for_each_vector<T>(0, length - 1, [&](int64_t col, int count) RG_LAMBDA {
    squares.add_squares(load(row + col, count));
  });
  const double last = row[length - 1], rest = squares.total();
  const bool clear = rest < 1e-60;  // nothing beside a Gram matrix's scale, and 1 / norm overflows
  const double beta = clear ? last : -std::copysign(std::sqrt(last * last + rest), last);
  const T scale = clear ? 0 : T(1 / (last - beta));
  for_each_vector<T>(0, length - 1, [&](int64_t col, int count) RG_LAMBDA {
    store(row + col, scale * load(row + col, count), count);
  });
  row[length - 1] = 1;
  beside = T(beta);
  return clear ? 0 : T((beta - last) / beta);
}

}  // namespace

template <class T>
Eigenproblem<T>::Eigenproblem(int64_t size, Arena& arena) : size_(size) {
  const int64_t padded = round_up(size, kLanesOf<T>);
  const int64_t stride = round_up(size, 2 * kLanes) + kLanes;  // rows fall in different cache sets
  matrix_ = {arena.take<T>(padded * stride), padded, padded, stride};
  vectors_ = {arena.take<T>((size + kGroup) * stride), size, size, stride};
  diagonal_ = arena.take<T>(size);
  beside_ = arena.take<T>(size);
  values_ = arena.take<T>(size);
  spent_ = arena.take<T>(size);
  taus_ = arena.take<T>(size);
  reflectors_ = arena.take<T>(3 * stride);
  partial_sums_ = arena.take<T>(kMaxPassTasks * stride);
  work_ = arena.take<T>(work_size());
  index_work_ = arena.take<int>(index_work_size());
}

// Householder's reduction, from the last row up. A reflection's update of the matrix waits for the
// pass that multiplies by the next reflector.
template <class T>
void Eigenproblem<T>::reduce(Team& team) {
  constexpr int lanes = kLanesOf<T>;
  const int64_t stride = matrix_.stride;
  std::fill_n(reflectors_, 3 * stride, T{});
  Update<T> pending{reflectors_, reflectors_ + stride};
  T *v = reflectors_ + 2 * stride, *y = partial_sums_;
  for (int64_t k = size_ - 1;; --k) {
    T* row = matrix_.at(k, 0);
    const int64_t width = round_up(k + 1, lanes);
    const T v_k = pending.v[k], w_k = pending.w[k];
    for (int64_t col = 0; col < width; col += lanes) {
      store(row + col, load(row + col) - v_k * load(pending.w + col) - w_k * load(pending.v + col));
    }
    diagonal_[k] = row[k];
    if (k == 0) return;
    // With zeros from k on, the pass may run to the end of a block and still spare these rows.
    pending.v[k] = pending.w[k] = 0;
    std::fill(row + k, row + width, T{});
    const T tau = taus_[k] = make_reflector(row, k, beside_[k - 1]);
    std::copy_n(row, width, v);

    const int64_t tasks = std::clamp<int64_t>(k * k / 2 / kPassTask, 1, kMaxPassTasks);
    const auto edge = [=](int64_t task) {
      return round_up(int64_t(k * std::sqrt(double(task) / tasks)), kRows<T>);
    };
    team.parallel_for(tasks, [&](int64_t task) {
      std::fill_n(y + task * stride, width, T{});
      update_and_multiply(matrix_, edge(task), edge(task + 1), pending, v, y + task * stride);
    });
    Vec<T> dot{};
    for (int64_t col = 0; col < width; col += lanes) {
      Vec<T> sum = load(y + col);
      for (int64_t task = 1; task < tasks; ++task) sum += load(y + task * stride + col);
      store(y + col, sum);
      dot += sum * load(v + col);
    }
    const T along = tau * tau * lane_sum<T>(dot) / 2;
    for (int64_t col = 0; col < width; col += lanes) {
      store(pending.w + col, tau * load(y + col) - along * load(v + col));
    }
    std::fill(pending.w + k, pending.w + width, T{});
    std::swap(pending.v, v);
  }
}

template <class T>
bool Eigenproblem<T>::solve(Team& team, const Lapack& lapack) {
  if (work_size() > INT_MAX) return false;
  reduce(team);
  std::copy_n(diagonal_, size_, values_);
  std::copy_n(beside_, size_ - 1, spent_);  // LAPACK destroys it
  char of_tridiagonal = 'I';
  int size = size_, stride = vectors_.stride, work = work_size(), index_work = index_work_size();
  int info = 0;
  std::get<Stedc<T>>(lapack)(&of_tridiagonal, &size, values_, spent_, vectors_.data, &stride, work_,
                             &work, index_work_, &index_work, &info);
  return info == 0;
}

template <class T>
double Eigenproblem<T>::residual(int64_t index, int64_t first, int64_t count, T* overlaps) {
  const T* v = vectors_.at(index, 0);
  T* r = work_;
  for (int64_t k = 0; k < size_; ++k) {
    const double before = k ? double(beside_[k - 1]) * v[k - 1] : 0;
    const double after = k + 1 < size_ ? double(beside_[k]) * v[k + 1] : 0;
    r[k] = T(before + (double(diagonal_[k]) - values_[index]) * v[k] + after);
  }
  const auto dot = [&](const T* other) {
    Vec<T> sum{};
    for_each_vector<T>(0, size_, [&](int64_t k, int lanes) RG_LAMBDA {
      sum += load(r + k, lanes) * load(other + k, lanes);
    });
    return lane_sum<T>(sum);
  };
  for (int64_t j = 0; j < count; ++j) overlaps[j] = dot(vectors_.at(first + j, 0));
  return std::sqrt(dot(r));
}

template <class T>
View<T> Eigenproblem<T>::leading_vectors(Team& team, int64_t count) {
  const View<T> leading = vectors_.block(size_ - count, 0, count, size_);
  // A group stays in L1 while the reflectors go by. Each pass applies one and measures the next.
  team.parallel_for(ceil_div(count, kGroup), [&](int64_t task) {
    const View<T> group = leading.block(task * kGroup, 0, kGroup, size_), reflectors = matrix_;
    for (int i = 0; i < kGroup; ++i) {
      std::fill(group.at(i, task * kGroup + i < count ? size_ : 0), group.at(i + 1, 0), T{});
    }
    T shares[kGroup] = {};
    for (int64_t k = 0; k < size_; ++k) {
      const int64_t next = std::min(k + 1, size_ - 1);
      Vec<T> dots[kGroup] = {};
      for (int64_t col = 0; col <= k; col += kLanesOf<T>) {
        const Vec<T> v = load(reflectors.at(k, col)), v_next = load(reflectors.at(next, col));
        RG_UNROLL for (int i = 0; i < kGroup; ++i) {
          const Vec<T> entry = load(group.at(i, col)) - shares[i] * v;
          store(group.at(i, col), entry);
          dots[i] += entry * v_next;
        }
      }
      const T tau = taus_[next];
      RG_UNROLL for (int i = 0; i < kGroup; ++i) shares[i] = tau * lane_sum<T>(dots[i]);
    }
  });
  return leading;
}

template class Eigenproblem<float>;
template class Eigenproblem<double>;

}  // namespace rg::RG_ISA

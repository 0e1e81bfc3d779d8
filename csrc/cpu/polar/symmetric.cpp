#include "cpu/polar/symmetric.h"

namespace rg::RG_ISA {

Symmetric::Symmetric(Arena& arena, int64_t size)
    : rest(Blocks::take_symmetric(arena, size)),
      diagonal(arena.take<float>(round_up(size, kLanes))),
      packed{nullptr, size, size} {
  packed.memory = arena.take<uint32_t>(packed.words());
}

void Symmetric::clear_padding() {
  const int64_t size = rest.rows, padded = round_up(size, kLanes);
  for (int64_t col = 0; col < size; col += kLanes) {
    std::fill(rest.at(size, col), rest.at(padded, col), 0.0f);
  }
}

// Moves a block's diagonal out, plus `extra`, and mirrors its lower half. The halves were rounded
// differently, and later steps would amplify that difference far more than any other error.
void Symmetric::split_diagonal(int64_t first, Floats extra) {
  float* const block = rest.at(first, first);
  Floats columns[kLanes], own{};
  RG_UNROLL for (int i = 0; i < kLanes; ++i) columns[i] = load(block + i * kLanes);
  transpose(columns);
  const Ints lane = Ints(lane_numbers());
  RG_UNROLL for (int i = 0; i < kLanes; ++i) {
    const Floats row = load(block + i * kLanes);
    own = lane == i ? row : own;
    store(block + i * kLanes, lane < i ? row : lane > i ? columns[i] : Floats{});
  }
  store(diagonal + first, own + extra);
}

// Calls split(first) for the first row of each block on the diagonal.
template <class Split>
static void for_each_diagonal_block(Team& team, int64_t size, const Split& split) {
  constexpr int64_t kTaskRows = 128;
  team.parallel_for(ceil_div(size, kTaskRows), [&](int64_t task) {
    const int64_t end = std::min(size, (task + 1) * kTaskRows);
    for (int64_t first = task * kTaskRows; first < end; first += kLanes) split(first);
  });
}

void Symmetric::finish(Team& team) {
  for_each_diagonal_block(team, rest.rows, [&](int64_t first) { split_diagonal(first, Floats{}); });
  pack(team, rest, Along::kRows, packed);
}

void Symmetric::assign(Team& team, const Formula& formula, Symmetric* twin) {
  const Symmetric &x = formula.x, &y = formula.y;
  Product product{rest, x.packed, y.packed, float(formula.alpha)};
  product.twin = twin ? twin->rest.data : nullptr;
  product.by_row = {{y.rest.data}, x.diagonal};
  product.by_column = {{x.rest.data}, y.diagonal};
  Addend* next = product.plain;
  for (const Term& term : formula.terms) {
    Addend& addend = &term.matrix == &x   ? product.by_column
                     : &term.matrix == &y ? product.by_row
                                          : *next++;
    addend = {term.matrix.rest.data, float(term.weight), float(term.twin_weight - term.weight)};
  }
  multiply(team, product);

  for_each_diagonal_block(team, rest.rows, [&](int64_t first) {
    const Floats both = product.alpha * load(x.diagonal + first) * load(y.diagonal + first);
    Floats own = both + float(formula.constant), other = both + float(formula.twin_constant);
    for (const Term& term : formula.terms) {
      own += float(term.weight) * load(term.matrix.diagonal + first);
      other += float(term.twin_weight) * load(term.matrix.diagonal + first);
    }
    split_diagonal(first, own);
    if (twin) twin->split_diagonal(first, other);
  });
  pack(team, rest, Along::kRows, packed);
  if (twin) pack(team, twin->rest, Along::kRows, twin->packed);
}

}  // namespace rg::RG_ISA

// The polar step on one matrix, in a job's scratch.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/sweep.h"

namespace rg::RG_ISA {

Job polar_job(int64_t rows, int64_t cols);

// Room for the matrix that `polar_in_place` works on.
View<float> take_iterate(Arena& arena, int64_t rows, int64_t cols);

// `energy` is the sum of the squares of x, and `arena` is where x came from.
void polar_in_place(Team& team, Arena arena, View<float> x, double energy,
                    const Iteration& iteration);

}  // namespace rg::RG_ISA

"""Describing several ranks' packed signs as csrc/common/tally_binding.h reads them."""

from collections.abc import Sequence

from torch import Tensor

from rgkernels.backends.native import DTYPE_CODE, Row


def tally_rows(
    ballots: Sequence[Tensor],
    scales: Sequence[Tensor],
    results: Sequence[Tensor],
    keys: Sequence[int] | None = None,
) -> list[Row]:
    """With `keys` the results are a vote's bytes, and without them the values to add to."""
    return [
        (
            rows.data_ptr(),
            len(rows),
            rows.stride(0),
            weights.data_ptr(),
            DTYPE_CODE[weights.dtype],
            weights.stride(0),
            len(result) * (8 if keys else 1),
            result.data_ptr(),
            key,
        )
        for rows, weights, result, key in zip(
            ballots, scales, results, keys or [0] * len(results), strict=True
        )
    ]

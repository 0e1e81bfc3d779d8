"""The trace-log geometry as it is defined, from a float64 SVD."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

WORKED = json.loads((Path(__file__).parent / "data" / "trace_log.json").read_text())

needs_weightwatcher = pytest.mark.skipif(not find_spec("weightwatcher"), reason="no weightwatcher")


def coordinate(weight, rank, normalization="weightwatcher", ridge=1e-6):
    matrix = weight.double().flatten(1)
    values = torch.linalg.svdvals(matrix)[:rank]
    values = values.clamp(min=values[0].detach() * ridge**0.5)
    unit = (
        max(matrix.shape) if normalization == "raw" else matrix.square().sum() / min(matrix.shape)
    )
    return (values.square() / unit).log().mean()


def normal_from(svd, matrix, rank, normalization="weightwatcher", ridge=1e-6):
    left, values, right = svd
    floored = values[:rank].clamp(min=values[0] * ridge**0.5)
    raw = 2 / rank * (left[:, :rank] / floored) @ right[:rank]
    return raw if normalization == "raw" else raw - 2 * matrix / matrix.square().sum()


def normal(weight, *args, **options):
    matrix = weight.detach().cpu().double().flatten(1)
    svd = torch.linalg.svd(matrix, full_matrices=False)
    return normal_from(svd, matrix, *args, **options).view(weight.shape)


def with_singular_values(values, rows, cols):
    left, right = (torch.linalg.qr(torch.randn(n, len(values)).double()).Q for n in (rows, cols))
    return ((left * values.double()) @ right.T).float()

"""Worked examples from the methods' published implementations, and the known counterexamples."""

import json
from pathlib import Path

import pytest
import torch

import rgkernels
from tests.accuracy import relative_error
from tests.optim.method_runs import BARE, Run, each_method

VECTORS = json.loads(Path(__file__).with_name("method_vectors.json").read_text())


def matrix(rows):
    return torch.tensor(rows, dtype=torch.float64)


@each_method
@pytest.mark.parametrize(
    ("dtype", "precision", "tolerance"),
    [
        (torch.float64, "auto", 1e-4),
        (torch.float32, "float32", 1e-4),
        (torch.float32, "auto", 0.02),
    ],
)
def test_three_steps_match_the_published_code(kernel_device, method, dtype, precision, tolerance):
    if tolerance > 1e-4 and rgkernels.backend_for(torch.empty(0, device=kernel_device)) == "torch":
        pytest.skip("the fallback's fast path may be plain bfloat16, with that iteration's error")
    case = VECTORS["normuon" if method == "NorMuon" else "methods"]
    after = case["after"] if method == "NorMuon" else case["after"][method]
    start = matrix(case["weight"])
    run = Run(method, start.to(kernel_device, dtype), precision=precision, **case["options"])
    moved = run.feed(*matrix(case["gradients"])).cpu() - start
    assert relative_error(moved, matrix(after) - start) < tolerance


ORTHOGONAL = matrix([[101, 20, 2, -2], [-20, 97, 20, -20], [-2, 20, 2, 101], [-2, 20, -101, -2]])
A = 100 * matrix([10, -3, 10, 10]).outer(matrix([10, 3, -10, 10])) / 309 + ORTHOGONAL / 103
B = matrix(
    [
        [-1, -1, 1, 1, 1],
        [-1, -1, 1, -1, -1],
        [1, -1, 1, 1, -1],
        [1, 500, -1, -1, 1],
        [1, 1, 1, -1, 1],
    ]
)
COLUMNS = ("SignMuon", "MuonUSign", "MuonSign", "SignSGD", "Muon", "EF21MuonUSign")
# The mean of <G, D> over 60 steps on f(W) = <G, W>. A method ascends where it is negative.
DESCENT = {
    ("A", "exact"): (-36.583, 88.869, 355.476, 355.476, 104, 103.148),
    ("A", "float32"): (-36.583, 61.892, 355.476, 355.476, 72.439, 71.955),
    ("B", "exact"): (None, -110.902, -476, 524, 508, 490.167),  # None: it depends on rounding
    ("B", "float32"): (508, -14.267, -476, 524, 357.842, 349.649),
}


@pytest.mark.parametrize(
    ("example", "precision", "method", "descent"),
    [
        (*row, method, descent)
        for row, values in DESCENT.items()
        for method, descent in zip(COLUMNS, values, strict=True)
        if descent is not None
    ],
)
def test_a_sign_beside_polar_can_ascend_a_linear_loss(device, example, precision, method, descent):
    dtype = torch.float64 if precision == "exact" else torch.float32
    gradient = {"A": A, "B": B}[example].to(device, dtype)
    run = Run(method, torch.zeros_like(gradient), precision=precision, **BARE)
    loss = (gradient * run.feed(*[gradient] * 60)).sum()
    assert -float(loss) / 60 == pytest.approx(descent, rel=1e-4)


def test_ef21_after_polar_can_average_to_the_wrong_sign(device):
    start = [matrix([[-0.8, 0.6], [-0.6, -0.8]]), matrix([[0.6, -0.8], [0, 0]])]
    cycle = [matrix([[0, -1], [-1, -7 / 12]]), matrix([[0, 1], [1, -7 / 12]])]
    run = Run("EF21SignMuon", matrix([[0, 0], [0, 0]]).to(device), precision="exact", **BARE)
    torch.testing.assert_close(run.feed(*start, *cycle).cpu(), matrix([[0, 0.7], [0, 0]]))
    # The last entry of polar(G) is -7/25 throughout, so the weight should rise.
    assert float(run.feed(*cycle * 20)[1, 1]) / 40 == pytest.approx(-7 / 40)

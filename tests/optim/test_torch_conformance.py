"""The inputs with which PyTorch checks its own Muon."""

import copy
from unittest import mock

import pytest
import torch

from rgkernels.optim import Muon
from tests.accuracy import relative_error
from tests.optim.stepping import assert_same, parameters, params_of, resumed, run, snapshot

# Importing torch's test tools would otherwise change these settings for every other test.
with (
    mock.patch("torch.backends.disable_global_flags"),
    mock.patch("hypothesis.settings"),
):
    from torch.testing._internal import common_optimizers

SHAPES = [(16, 24), (32, 8)]
# The deliberate difference: more than two dimensions are allowed, so 3-D is only ambiguous.
MESSAGES = {"only support 2D parameters": "a 3-D tensor is ambiguous"}

torchs_inputs = pytest.mark.parametrize(
    "case", common_optimizers.optim_inputs_func_muon("cpu"), ids=lambda case: case.desc
)


@torchs_inputs
def test_it_moves_as_torchs_muon_does(case, device):
    ours, theirs = (
        run(build(parameters(*SHAPES, device=device), **case.kwargs), range(3))
        for build in (Muon, torch.optim.Muon)
    )
    start = parameters(*SHAPES, device=device)
    for origin, mine, other in zip(start, snapshot(ours), snapshot(theirs), strict=True):
        assert mine.keys() == other.keys()
        torch.testing.assert_close(mine["momentum_buffer"], other["momentum_buffer"])
        # torch's bfloat16 iteration sets the tolerance.
        assert relative_error(mine["param"] - origin, other["param"] - origin) < 0.05


@torchs_inputs
def test_it_has_torchs_defaults_and_resumes_exactly(case):
    saved = run(Muon(parameters(*SHAPES), **case.kwargs), [0])
    assert (
        saved.defaults.items() >= torch.optim.Muon(params_of(saved), **case.kwargs).defaults.items()
    )
    fresh, twin = resumed(Muon(parameters(*SHAPES)), saved), copy.deepcopy(saved)
    assert vars(twin).keys() >= {key for key in vars(saved) if not key.startswith("_")}
    assert_same(snapshot(run(fresh, [1])), snapshot(run(saved, [1])))


@pytest.mark.parametrize(
    "case",
    common_optimizers.optim_error_inputs_func_muon("cpu", torch.float32),
    ids=lambda case: case.optimizer_error_input.desc,
)
def test_it_raises_torchs_errors(case):
    given = case.optimizer_error_input
    params = parameters((2, 3)) if given.params is None else given.params
    expect = pytest.warns if issubclass(case.error_type, Warning) else pytest.raises
    expected = expect(case.error_type, match=MESSAGES.get(given.desc, case.error_regex))
    if case.error_on == common_optimizers.OptimizerErrorEnum.CONSTRUCTION_ERROR:
        with expected:
            Muon(params, **given.kwargs)
    else:
        optimizer = Muon(params, **given.kwargs)
        with expected:
            optimizer.step()

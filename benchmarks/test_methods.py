"""Each method's whole step, beside its first baseline's."""

import pytest

from rgkernels.bench.methods import METHODS


@pytest.mark.parametrize("method", METHODS)
def test_method(case, method):
    case.time_steps(METHODS[method](case.device)[0])


@pytest.mark.parametrize("method", METHODS)
def test_baseline(case, method):
    case.time_steps(METHODS[method](case.device)[1])

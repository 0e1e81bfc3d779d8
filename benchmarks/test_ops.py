"""The public functions on their own."""

import pytest

import rgkernels
from rgkernels.bench.workloads import Data


@pytest.fixture
def tensors(case):
    return Data(case.device).draw(case.shapes)


def test_polar(case, tensors):
    case.time(lambda: rgkernels.polar(tensors[1]))


def test_ef21_update(case, tensors):
    case.time(lambda: list(map(rgkernels.ef21_update, *tensors)))


def test_pack_signs(case, tensors):
    case.time(lambda: list(map(rgkernels.pack_signs, tensors[1])))


def test_unpack_signs(case, tensors):
    packed = list(map(rgkernels.pack_signs, tensors[1]))
    case.time(lambda: list(map(rgkernels.unpack_signs, packed)))

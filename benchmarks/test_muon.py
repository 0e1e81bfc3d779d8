"""Muon's whole step, beside each peer's."""

import pytest
import torch

from rgkernels.bench.contestants import ours
from rgkernels.bench.peers import peers


def test_muon(case):
    case.time_steps(ours("Muon"))


@pytest.mark.parametrize("name", peers(torch.device("cuda"), compile=True))
def test_peer(case, name):
    peer = peers(case.device, compile=case.device.type == "cuda").get(name)
    if peer is None:
        pytest.skip(f"{name} is a peer only on a GPU")
    case.time_steps(peer)

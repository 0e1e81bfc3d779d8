"""The optimizers. Import them from `rgkernels.optim`."""

from rgkernels.optim.methods import (
    EF21MuonSign,
    EF21MuonUSign,
    EF21SignMuon,
    Muon,
    MuonSign,
    MuonUSign,
    NorMuon,
    SignMuon,
    SignSGD,
)
from rgkernels.optim.routing import param_groups

__all__ = [
    "EF21MuonSign",
    "EF21MuonUSign",
    "EF21SignMuon",
    "Muon",
    "MuonSign",
    "MuonUSign",
    "NorMuon",
    "SignMuon",
    "SignSGD",
    "param_groups",
]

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
]

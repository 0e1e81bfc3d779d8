"""The optimizers. Import them from `rgkernels.optim`."""

from rgkernels.optim.methods import (
    METHODS,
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
from rgkernels.optim.optimizer import MatrixOptimizer
from rgkernels.optim.qk_clip import qk_clip
from rgkernels.optim.routing.groups import param_groups
from rgkernels.optim.trace_log.optimizer import TraceLogRG
from rgkernels.optim.trainers.hugging_face import for_trainer
from rgkernels.optim.trainers.timm import register_timm

__all__ = [
    "METHODS",
    "EF21MuonSign",
    "EF21MuonUSign",
    "EF21SignMuon",
    "MatrixOptimizer",
    "Muon",
    "MuonSign",
    "MuonUSign",
    "NorMuon",
    "SignMuon",
    "SignSGD",
    "TraceLogRG",
    "for_trainer",
    "param_groups",
    "qk_clip",
    "register_timm",
]

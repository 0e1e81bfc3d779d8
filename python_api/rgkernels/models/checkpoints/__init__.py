"""A model's tensors, by name, from a checkpoint as training code saves it."""

from rgkernels.models.checkpoints.checkpoint import Checkpoint, open_checkpoint
from rgkernels.models.checkpoints.series import in_number_order, open_series
from rgkernels.models.checkpoints.stored import StoredTensor

__all__ = ["Checkpoint", "StoredTensor", "in_number_order", "open_checkpoint", "open_series"]

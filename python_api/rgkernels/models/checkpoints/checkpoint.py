"""One model, from one file or from its shards."""

import re
from pathlib import Path
from typing import NamedTuple

from rgkernels.models.checkpoints.files import listed, local_path, read_head, weight_files
from rgkernels.models.checkpoints.quantized import dequantized
from rgkernels.models.checkpoints.safetensors_file import is_safetensors, safetensors_contents
from rgkernels.models.checkpoints.stored import Contents, StoredTensor, UnreadableFileError
from rgkernels.models.checkpoints.torch_file import torch_contents

# What DistributedDataParallel and torch.compile put in front of every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
# As in Trainer's checkpoint-500 and Lightning's epoch=3-step=500.ckpt.
_STEP = re.compile(r"(?:step|checkpoint|ckpt|iter)[-_=]?(\d+)", re.IGNORECASE)


class Checkpoint(NamedTuple):
    """A model's floating-point tensors, of which none has been read yet."""

    source: str
    tensors: dict[str, StoredTensor]
    step: int | None  # of the training run, if the file or its name says
    notes: list[str]  # a sentence on each part that was not read


def open_checkpoint(source: str | Path) -> Checkpoint:
    """Find a model's names, shapes and dtypes. No code from its files runs.

    Args:
        source: a safetensors file, a file of `torch.save`, a Hugging Face folder or shard index,
            or a model's name on the Hugging Face Hub, with an optional `@revision`.
    """
    files, notes = weight_files(local_path(source))
    tensors: dict[str, StoredTensor] = {}
    step = _step_in_name(Path(source))
    for file in files:
        contents = _contents(file)
        if tensors.keys() & contents.tensors.keys():
            raise ValueError(f"{source} holds several models, in {listed(files)}: name one file")
        tensors |= contents.tensors
        step = step if contents.step is None else contents.step
        notes += [f"Did not read the tensors under {k!r} in {file}." for k in contents.passed_over]
    if not (tensors := dequantized(_unwrapped(tensors))):
        raise ValueError(f"{source} holds no floating-point weights: save model.state_dict()")
    return Checkpoint(str(source), tensors, step, notes)


def _contents(file: Path) -> Contents:
    is_safe = is_safetensors(read_head(file))
    try:
        return safetensors_contents(file) if is_safe else torch_contents(file)
    except (UnreadableFileError, MemoryError):
        raise
    except Exception as error:  # a damaged file makes the readers raise almost anything
        raise UnreadableFileError(
            f"{file} is damaged, or is neither safetensors nor a state dict that "
            f"torch.load(weights_only=True) can read ({type(error).__name__})"
        ) from error


def _unwrapped(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    short: dict[str, StoredTensor] = {}
    for name, tensor in tensors.items():
        inner = _WRAPPERS.sub("", name)
        short[name if inner in short or inner in tensors else inner] = tensor
    return short


def _step_in_name(path: Path) -> int | None:
    found = _STEP.search(path.name) or _STEP.search(path.parent.name)
    return int(found[1]) if found else None

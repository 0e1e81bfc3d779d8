"""A model's tensors, by name, from a checkpoint as training code saves it."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

# Where checkpoints keep the model, beside its optimizer and its averaged copy.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights")
# What DistributedDataParallel and torch.compile put in front of every name.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
# A Hugging Face folder's weights, in order of preference.
_IN_FOLDER = ("*.safetensors.index.json", "*.safetensors", "*.bin.index.json", "*model.bin")


def read_tensors(path: str | Path) -> dict[str, Tensor]:
    """The model's floating-point tensors, on the CPU and in their saved dtypes.

    `path` is a safetensors file, a file of `torch.save`, or a Hugging Face folder or shard index.
    A tied weight is listed once, under its first name. No code from the file runs.
    """
    tensors: dict[str, Tensor] = {}
    seen = set()
    for file in _files(Path(path).expanduser()):
        for name, tensor in _walk(_load(file)):
            if not tensor.is_floating_point() or tensor.layout != torch.strided:
                continue
            identity = (tensor.data_ptr() or name, tensor.shape, tensor.stride())
            if identity not in seen:
                seen.add(identity)
                short = _WRAPPERS.sub("", name)
                tensors[name if short in tensors else short] = tensor.detach()
    if not tensors:
        raise ValueError(f"{path} holds no floating-point weights: save model.state_dict()")
    return tensors


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        found = next(filter(None, (sorted(path.glob(glob)) for glob in _IN_FOLDER)), None)
        if not found:
            raise ValueError(f"the folder {path} has no Hugging Face weights: name a file")
        return [file for entry in found for file in _files(entry)]
    if path.name.endswith(".index.json"):
        try:
            shards = json.loads(path.read_bytes())["weight_map"].values()
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a shard index with a weight_map") from error
        return [path.with_name(shard) for shard in sorted(set(shards))]
    return [path]


class _Ignored:
    """Stands in for each class or function that a checkpoint names, such as its run's settings."""

    def __init__(self, *args: Any) -> None: ...
    def __setstate__(self, state: Any) -> None: ...


def _load(file: Path) -> Any:
    with file.open("rb") as stream:
        is_safetensors = stream.read(9).endswith(b"\0{")  # the header's length, then its JSON
    try:
        if is_safetensors:
            return load_file(file)
        zipped = zipfile.is_zipfile(file)
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else []
        with torch.serialization.safe_globals([(_Ignored, name) for name in foreign]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipped)
    except Exception as error:  # a damaged file makes the readers raise almost anything
        raise ValueError(
            f"{file} is damaged, or is neither safetensors nor a state dict that "
            f"torch.load(weights_only=True) can read ({type(error).__name__})"
        ) from error


def _walk(node: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield name or "tensor", node
    elif isinstance(node, list | tuple):
        yield from _walk(dict(enumerate(node)), name)
    elif isinstance(node, Mapping) and "param_groups" not in node:  # that is an optimizer's
        for key in _MODEL_KEYS:
            if isinstance(node.get(key), Mapping) and (model := list(_walk(node[key], name))):
                yield from model
                return
        for key, child in node.items():
            yield from _walk(child, f"{name}.{key}" if name else str(key))

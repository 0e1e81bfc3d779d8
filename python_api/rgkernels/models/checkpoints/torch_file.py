"""A file of `torch.save`: a state dict, alone or among the rest of a training run."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgkernels.core.buckets import grouped
from rgkernels.models.checkpoints.stand_ins import stand_ins
from rgkernels.models.checkpoints.stored import Contents, StoredTensor, UnreadableFileError

# Where checkpoints keep the model, beside its optimizer and its averaged copy.
_MODEL_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights")
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration")
# What a pickle shows of a file that `weights_only=True` cannot read.
_REFUSED = {
    rb"^\x80[\x04\x05]": "was saved with pickle_protocol=4 or 5: save it with torch's default",
    rb"^\x80\x02c__torch__": "is a TorchScript program: save its state_dict()",
    rb"\n_rebuild_wrapper_subclass\n": "holds tensor subclasses, such as FSDP2's shards: "
    "save a full state dict of plain tensors",
}
_NOT_ON_META = (b"\n_rebuild_sparse_tensor\n", b"\n_rebuild_qtensor\n")


def torch_contents(file: Path) -> Contents:
    """A tied weight is listed once, under its first name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of deprecations, which are the writer's concern
        saved = _load(file)
    tensors, seen = {}, set()
    for (name, tensor), *tied in grouped(_walk(saved), lambda named: _identity(named[1])):
        seen.add(_identity(tensor))
        tensors[name] = _stored(file, tensor)._replace(other_names=tuple(n for n, _ in tied))
    if not isinstance(saved, Mapping):
        return Contents(tensors)
    step = next((saved[key] for key in _STEP_KEYS if type(saved.get(key)) is int), None)
    passed_over = [
        str(key)
        for key, child in saved.items()
        if isinstance(child, Mapping)
        and any(tensor.ndim > 1 and _identity(tensor) not in seen for _, tensor in _walk(child))
    ]
    return Contents(tensors, step, tuple(passed_over))


def _load(file: Path) -> Any:
    """What was saved. Where torch allows it, tensors are meta tensors that know their places."""
    load = partial(torch.load, file, weights_only=True)
    if not zipfile.is_zipfile(file):  # the format before torch 1.6
        return load(map_location="cpu")
    with zipfile.ZipFile(file) as archive:
        pickled = archive.read(next(n for n in archive.namelist() if n.endswith("/data.pkl")))
        repacked = any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist())
    for sign, cause in _REFUSED.items():
        if re.search(sign, pickled):
            raise UnreadableFileError(f"{file} {cause}")
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    with torch.serialization.safe_globals(stand_ins(foreign, pickled)):
        if repacked or any(maker in pickled for maker in _NOT_ON_META):
            return load(map_location="cpu", mmap=not repacked)
        return load(map_location="meta")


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


def _identity(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    start = _position(tensor) if tensor.is_meta else tensor.data_ptr()
    return start or id(tensor), tensor.shape, tensor.stride()


def _stored(file: Path, tensor: Tensor) -> StoredTensor:
    shape = tuple(tensor.shape)
    if tensor.is_quantized:
        return StoredTensor(shape, torch.float32, tensor.dequantize)
    if not tensor.is_meta:
        return StoredTensor(shape, tensor.dtype, tensor.detach().to_dense)
    if not tensor.numel():
        return StoredTensor(shape, tensor.dtype, partial(torch.empty, shape, dtype=tensor.dtype))
    unreadable = "" if _position(tensor) else "it was saved from the meta device, without values"
    return StoredTensor(shape, tensor.dtype, partial(_read, file, tensor), unreadable)


def _position(tensor: Any) -> int | None:
    """Where in the file a meta tensor's first entry is. See "Layout control" in torch's manual."""
    start = getattr(tensor.untyped_storage(), "_checkpoint_offset", None)
    return None if start is None else start + tensor.storage_offset() * tensor.itemsize


def _read(file: Path, tensor: Tensor) -> Tensor:
    """`torch.load(mmap=True)` would do, but Linux refuses to map a file larger than memory."""
    span = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    data = torch.empty(span * tensor.itemsize, dtype=torch.uint8)
    with file.open("rb") as stream:
        stream.seek(_position(tensor) or 0)
        if stream.readinto(data.numpy().data) != len(data):
            raise UnreadableFileError(f"{file} is damaged, or has changed since it was opened")
    return data.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())

"""A safetensors file."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from rgkernels.models.checkpoints.stored import Contents, StoredTensor

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I8": torch.int8,
    "BOOL": torch.bool,
}
_PACKED = torch.uint8  # any other type holds indices, or several weights in an entry


def is_safetensors(head: bytes) -> bool:
    return head[7:9] == b"\0{"  # the header's length, then its JSON


def safetensors_contents(file: Path) -> Contents:
    with _open(file) as opened:
        slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
        tensors = {
            name: StoredTensor(
                tuple(entry.get_shape()),
                _DTYPES.get(entry.get_dtype(), _PACKED),
                partial(_read, file, name),
            )
            for name, entry in slices.items()
        }
    return Contents(tensors)


def _read(file: Path, name: str) -> Tensor:
    with _open(file) as opened:
        return opened.get_tensor(name)


def _open(file: Path) -> Any:
    # Linux refuses to map a file that is larger than memory.
    return safe_open(file, "pt", backend="pread")

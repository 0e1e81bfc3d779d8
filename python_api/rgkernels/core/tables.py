"""Tuning tables: those in rgkernels/tables, and those that `rgkernels tune` writes."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

FORMAT = 1
ENGINES = ("int16", "triton", "float16", "bfloat16", "float32")
TILES = (64, 128)
_SHIPPED = Path(__file__).parents[1] / "tables"


class Choice(NamedTuple):
    engine: str
    tile: int | None = None  # Triton's. None takes a small matrix whole, in one kernel.


class Tiling(NamedTuple):
    """How Triton runs the products of one size of tile. Only the size changes a result's bits."""

    depth: int  # entries of each inner product that a stage of the pipeline holds
    warps: int
    stages: int
    efficiency: float  # the rate of arithmetic, over the library's on large products


class Gpu(NamedTuple):
    multiprocessors: int
    teraflops: float  # of the library's large float16 products
    terabytes_per_second: float


@dataclass(frozen=True, eq=False)
class Table:
    device: str
    architecture: str
    source: str  # where the numbers come from
    shapes: Mapping[tuple[int, int], Choice]  # by shorter and longer side; these overrule the rule
    gpu: Gpu | None = None
    tilings: Mapping[int, Tiling] = field(default_factory=dict)

    def choice(self, rows: int, cols: int) -> Choice | None:
        return self.shapes.get((min(rows, cols), max(rows, cols)))

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "device": self.device,
            "architecture": self.architecture,
            "source": self.source,
            "gpu": self.gpu and self.gpu._asdict(),
            "tilings": {str(tile): tiling._asdict() for tile, tiling in self.tilings.items()},
            "shapes": {f"{n}x{m}": choice._asdict() for (n, m), choice in self.shapes.items()},
        }

    @cached_property
    def digest(self) -> str:
        text = json.dumps(self.as_json() | {"source": ""}, sort_keys=True)
        return hashlib.blake2s(text.encode(), digest_size=6).hexdigest()


@cache
def architecture(device: torch.device) -> str:
    """The name that a table for `device` carries."""
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        return properties.gcnArchName if torch.version.hip else f"sm_{properties.major}0"
    if device.type == "cpu":
        return torch.backends.cpu.get_cpu_capability().lower()
    return device.type


@cache
def shipped_tables() -> dict[str, Table]:
    return {path.stem: read_table(str(path)) for path in sorted(_SHIPPED.glob("*.json"))}


@cache  # so that a file that is edited during a run changes nothing in it
def read_table(path: str) -> Table:
    try:
        return _parsed(json.loads(Path(path).expanduser().read_bytes()))
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"{path} is not a tuning table that `rgkernels tune` wrote "
            f"({type(error).__name__}: {error})"
        ) from None


def _parsed(saved: dict[str, Any]) -> Table:
    if saved["format"] != FORMAT:
        raise ValueError(f"its format is {saved['format']}, and this release reads {FORMAT}")
    gpu = Gpu(**saved["gpu"]) if saved.get("gpu") else None
    tilings = {tile: Tiling(**saved["tilings"][str(tile)]) for tile in TILES if gpu}
    for tile, tiling in tilings.items():
        if tiling.depth not in (16, 32, 64, tile):
            raise ValueError(f"a depth of {tiling.depth} does not divide the tile of {tile}")
    shapes = {}
    for name, entry in saved["shapes"].items():
        short, long = sorted(map(int, name.split("x")))
        choice = shapes[short, long] = Choice(**entry)
        tiles = [*tilings, *[None] * (long <= max(TILES))] if choice.engine == "triton" else [None]
        if choice.engine not in ENGINES or choice.tile not in tiles:
            raise ValueError(f"{name} cannot run as {entry}")
    return Table(saved["device"], saved["architecture"], saved["source"], shapes, gpu, tilings)

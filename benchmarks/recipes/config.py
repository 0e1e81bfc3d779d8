"""What defines a run. All of it is plain data, which goes into the fingerprint and the record."""

from dataclasses import dataclass, field
from typing import Any


class RecipeError(Exception):
    """A problem that the user can fix; the command line shows it without a traceback."""


@dataclass(frozen=True)
class Settings:
    """Everything that the arms of a recipe share."""

    model: str
    dataset: str
    batch: int  # images or rows of text in one update, on each client
    micro_batch: int | None = None  # of those, how many go through the model at once
    # A run is either whole epochs, evaluated after each, or steps, evaluated every `eval_every`.
    epochs: int | None = None
    steps: int | None = None
    eval_every: int | None = None
    eval_size: int | None = None  # images or rows of each split that are evaluated
    schedule: str = "cosine"  # schedules.py has the others
    clip: float | None = None
    label_smoothing: float = 0.0
    bfloat16: bool = False
    spectra: bool = True
    log_gain: bool = False

    # Images
    augmentation: str | None = None
    cifar_deviation: tuple[float, float, float] | None = None
    train_size: int | None = None
    clients: int | None = None
    shards: str | None = None

    # Text
    context: int | None = None
    window: int | None = None  # of nanochat's short layers, if not a quarter of the context
    tokenizer: str | None = None  # without one, a BPE is trained on the data
    vocabulary: int | None = None
    rows: str | None = None
    train_tokens: int | None = None
    held_out_tokens: int | None = None


@dataclass(frozen=True)
class Group:
    """The peak and floor of one parameter group's rate, and its other keys."""

    lr: float
    floor: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Arm:
    """An optimizer, and a group for each role that the model gives its parameters."""

    optimizer: str  # "SGD", "AdamW" or a class of rgkernels.optim
    groups: dict[str, Group]
    warmup_epochs: int = 0
    warmup_fraction: float = 0.0
    trace_log: dict[str, Any] | None = None  # the arguments of a TraceLogRG around it


@dataclass(frozen=True)
class Run:
    """One replicate of one arm."""

    recipe: str
    version: str
    arm: str
    seed: int
    settings: Settings
    optimization: Arm

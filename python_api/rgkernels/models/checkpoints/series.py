"""The checkpoints of a training run, in order."""

import re
from collections.abc import Sequence
from pathlib import Path

from rgkernels.models.checkpoints.checkpoint import Checkpoint, open_checkpoint
from rgkernels.models.checkpoints.files import has_weights

_DIGITS = re.compile(r"\d+")


def open_series(sources: Sequence[str]) -> list[Checkpoint]:
    """Open each source. The output folder of a Hugging Face `Trainer` stands for its checkpoints.

    They come by step where all have one, by number where their names differ only in numbers, and
    otherwise as given.
    """
    checkpoints = [found for source in dict.fromkeys(sources) for found in _opened(source)]
    if all(checkpoint.step is not None for checkpoint in checkpoints):
        return sorted(checkpoints, key=lambda checkpoint: checkpoint.step or 0)
    if len({_DIGITS.sub("", checkpoint.source) for checkpoint in checkpoints}) == 1:
        return sorted(checkpoints, key=lambda checkpoint: in_number_order(checkpoint.source))
    return checkpoints


def in_number_order(name: str) -> str:
    """A key that sorts layer 2 before layer 10."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(12), name)


def _opened(source: str) -> list[Checkpoint]:
    folder = Path(source).expanduser()
    earlier = [child for child in folder.glob("checkpoint-[0-9]*") if child.is_dir()]
    if earlier and not has_weights(folder):
        return list(map(open_checkpoint, earlier))
    checkpoint = open_checkpoint(source)
    if earlier:
        checkpoint.notes.append(
            f"Read the final model in {source}: for the run, name {folder / 'checkpoint-*'}."
        )
    return [checkpoint]

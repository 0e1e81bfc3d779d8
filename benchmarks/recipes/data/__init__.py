"""The recipes' data: whole splits in memory, and samplers that can be checkpointed."""

from benchmarks.recipes.config import Settings
from benchmarks.recipes.data.base import SPLITS, Batch, Data, Source

__all__ = ["SPLITS", "Batch", "Data", "Source", "load_data"]


def load_data(settings: Settings, source: Source) -> Data:
    # torchvision and the text libraries take seconds to import, and a run needs only one side.
    if settings.context:
        from benchmarks.recipes.data.text import load_text

        return load_text(settings, source)
    from benchmarks.recipes.data.images import load_images

    return load_images(settings, source)

"""The recipes' models."""

from benchmarks.recipes.config import Settings
from benchmarks.recipes.models.base import Model
from benchmarks.recipes.models.classifiers import CNN2, MLP3, ResNet9, ResNet18
from benchmarks.recipes.models.nanochat import Nanochat
from benchmarks.recipes.models.transformers import NanoGPT, ViT

__all__ = ["Model", "build_model"]

_CLASSIFIERS = {"mlp3": MLP3, "vit": ViT, "cnn2": CNN2, "resnet9": ResNet9, "resnet18": ResNet18}


def build_model(settings: Settings, input_shape: tuple[int, ...]) -> Model:
    """The model for inputs of (channels, side, side) or (context,), from the global generator."""
    if settings.model in _CLASSIFIERS:
        return _CLASSIFIERS[settings.model](*input_shape[:2])
    assert settings.vocabulary
    if settings.model == "nanogpt":
        return NanoGPT(settings.vocabulary, *input_shape)
    return Nanochat(int(settings.model[1:]), settings.vocabulary, input_shape[0], settings.window)

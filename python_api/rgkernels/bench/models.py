"""A Hugging Face or timm model, built from its configuration, and random batches for it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rgkernels.bench.workloads import Shape
from rgkernels.core.layout import Layout, matrix_layout
from rgkernels.optim import param_groups

_USUAL_IMAGE = (3, 224, 224)


def build_model(name: str, device: torch.device) -> nn.Module:
    """With random weights. Only a configuration is ever downloaded."""
    build = _builder(name)
    with device:
        return build()


def _builder(name: str) -> Callable[[], nn.Module]:
    if "/" not in name and not Path(name).exists() and find_spec("timm"):
        import timm

        if timm.is_model(name):
            return partial(timm.create_model, name)
    if not find_spec("transformers"):
        raise RuntimeError(f"--model {name} needs transformers, or timm for one of its names")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(
            name, trust_remote_code=False, use_cache=False, use_pretrained_backbone=False
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{name} is not a timm name, and transformers cannot read its configuration: "
            + str(error).splitlines()[0]
        ) from None
    if config.model_type == "timm_wrapper":
        wrapper = transformers.TimmWrapperForImageClassification
        return lambda: wrapper(config).timm_model
    # The class that was saved has the head, which for a language model is much of the work.
    saved = [getattr(transformers, kind, None) for kind in config.architectures or ()]
    return partial(next(filter(None, saved), transformers.AutoModel.from_config), config)


def muon_layouts(model: nn.Module) -> dict[Tensor, Layout]:
    """The parameters that `param_groups` gives to Muon, and how it divides each into matrices."""
    keys = ("batch_dims", "split", "transposed")
    return {
        param: matrix_layout(param.shape, **{key: group[key] for key in keys if key in group})
        for group in param_groups(model)
        if group["use_muon"]
        for param in group["params"]
    }


def muon_layers(model: nn.Module) -> dict[str, Shape]:
    layouts = muon_layouts(model)
    layers: dict[str, Shape] = {}
    for name, param in model.named_parameters():
        if layout := layouts.get(param):
            for number, shape in enumerate(layout.shapes):
                part = f"[{number}]" * (len(layout.shapes) > 1)
                layers[name + part] = (layout.batch, *shape) if layout.batch > 1 else shape
    return layers


@dataclass
class Task:
    """Random inputs and targets for a model that reads text or images."""

    model: Any
    batch: int
    sequence: int

    def __post_init__(self) -> None:
        reads = getattr(self.model, "main_input_name", "pixel_values")
        if reads not in ("input_ids", "pixel_values"):
            kind = type(self.model).__name__
            raise ValueError(f"{kind} reads {reads}, and only text and images can be made up")
        self.unit = "tokens" if reads == "input_ids" else "images"
        self.units = self.batch * (self.sequence if self.unit == "tokens" else 1)
        if self.unit == "tokens":
            self._text = self.model.config.get_text_config()
            longest = getattr(self._text, "max_position_embeddings", None) or 0
            if 0 < longest < self.sequence:
                raise ValueError(f"--sequence {self.sequence} is over the model's {longest} tokens")

    def loss(self) -> Tensor:
        """The cross-entropy of the model's first output, which is its logits if it has a head."""
        output = self.model(self._images()) if self.unit == "images" else self._read_tokens()
        scores = (output if isinstance(output, Tensor) else output[0]).flatten(0, -2)
        targets = torch.randint(scores.shape[1], scores.shape[:1], device=scores.device)
        return nn.functional.cross_entropy(scores.float(), targets)

    def _read_tokens(self) -> Any:
        shape = self.batch, self.sequence
        tokens = torch.randint(self._text.vocab_size, shape, device=self.model.device)
        decoder = {"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {}
        return self.model(input_ids=tokens, **decoder)

    def _images(self) -> Tensor:
        channels, *sides = getattr(self.model, "pretrained_cfg", {}).get("input_size", _USUAL_IMAGE)
        config = getattr(self.model, "config", None)
        if size := getattr(config, "image_size", None):
            sides = [size, size] if isinstance(size, int) else size
        shape = self.batch, getattr(config, "num_channels", channels), *sides
        weight = next(self.model.parameters())
        return torch.randn(shape, dtype=weight.dtype, device=weight.device)

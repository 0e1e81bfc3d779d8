"""nanochat's pre-training recipe, whose batch, length and rates follow from the model's size."""

import math
import re
from dataclasses import replace
from typing import Any

from benchmarks.recipes.config import Arm, Group, RecipeError, Settings
from benchmarks.recipes.models.nanochat import GATE_CHANNELS, HEAD_SIZE, width_at
from benchmarks.recipes.recipe import Recipe
from rgkernels.optim import METHODS

REFERENCE_BATCH = 2**19
VOCABULARY = 32_768
WINDOW_MULTIPLE = 128
# role: rate, betas, decay
ADAMW = {
    "head": (0.008, (0.8, 0.96), 0.01),
    "embedding": (0.3, (0.8, 0.995), 0.001),
    "value_embeddings": (0.15, (0.8, 0.995), 0.01),
    "stream_scales": (0.005, (0.8, 0.95), 0.05),
    "input_scales": (0.5, (0.96, 0.95), 0.0),
    "smear_and_backout": (0.2, (0.8, 0.95), 0.0),
}


def token_budget(depth: int) -> int:
    """Twelve tokens for each parameter of the blocks and the head."""
    width = width_at(depth)
    gates = math.ceil(depth / 2) * (width // HEAD_SIZE) * GATE_CHANNELS
    return 12 * (12 * depth * width**2 + gates + VOCABULARY * width)


def _depth(model: str) -> int:
    if not re.fullmatch(r"d[1-9]\d*", model):
        raise RecipeError(f"nanochat's model is a depth, such as d4 or d12, and not {model!r}.")
    return int(model[1:])


class NanochatRecipe(Recipe):
    def settings(self, overrides: dict[str, Any]) -> Settings:
        depth = _depth(overrides.get("model", self.defaults.model))
        budget = token_budget(depth)
        tokens = 2 ** round(math.log2(REFERENCE_BATCH * (budget / token_budget(12)) ** 0.383))
        context = self.defaults.context
        if depth == 4:
            tokens, context = 32_768, 512
        context = overrides.get("context", context)
        assert context
        batch = overrides.get("batch", max(1, tokens // context))
        window = math.ceil(context / 4 / WINDOW_MULTIPLE) * WINDOW_MULTIPLE
        derived = {
            "context": context,
            "window": None if depth == 4 or window == context // 4 else window,
            "batch": batch,
            "steps": budget // (batch * context),
            "train_tokens": 2 * budget,  # cropping leaves much of the text unread
        }
        return replace(self.defaults, **derived | overrides)

    def arm(self, name: str, settings: Settings) -> Arm:
        if name not in METHODS:
            raise RecipeError(f"nanochat has no arm {name!r}. It has: {', '.join(METHODS)}.")
        assert settings.context
        depth = _depth(settings.model)
        width = width_at(depth)
        by_batch = math.sqrt(settings.batch * settings.context / REFERENCE_BATCH)
        by_width = math.sqrt(768 / width)
        decay = 0.28 * by_batch * token_budget(12) / token_budget(depth)

        options = {
            "momentum": 0.97,
            "ns_coefficients": "polar_express",
            "cautious_weight_decay": True,
        }
        if name == "NorMuon":
            options |= {"equilibrate": True, "renormalize": True}
        # nanochat multiplies a tall matrix's decay by lambda, as it does the step.
        tallness = {"hidden": 1, "mlp_inputs": 4, "value_gates": width // HEAD_SIZE / GATE_CHANNELS}
        groups = {
            role: Group(
                0.02 * by_batch, options=options | {"weight_decay": decay * max(1, ratio) ** 0.5}
            )
            for role, ratio in tallness.items()
        }
        for role, (lr, betas, decay) in ADAMW.items():
            if role != "smear_and_backout":
                lr *= by_batch
            if role in ("head", "embedding", "value_embeddings"):
                lr *= by_width
            groups[role] = Group(
                lr, options={"use_muon": False, "betas": betas, "eps": 1e-10, "weight_decay": decay}
            )
        return Arm(name, groups)

"""A recipe, and the runs that it makes of the user's choices."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.recipes.arms import with_trace_log
from benchmarks.recipes.config import Arm, RecipeError, Run, Settings
from rgkernels.optim import METHODS


@dataclass(frozen=True)
class Recipe:
    name: str
    defaults: Settings
    seeds: tuple[int, ...]
    arms: dict[str, Arm]
    version: str = "1"
    other_models: tuple[str, ...] = ()
    published: dict[str, float] = field(default_factory=dict)  # test accuracy, on the defaults

    def runs(
        self, arms: Sequence[str] = (), seeds: Sequence[int] = (), **overrides: Any
    ) -> list[Run]:
        """The runs of `arms` and `seeds`, by default all, with some `Settings` overridden."""
        settings = self.settings(overrides)
        self._check(settings)
        return [
            Run(self.name, self.version, name, seed, settings, self.arm(name, settings))
            for seed in seeds or self.seeds
            for name in arms or self.arms
        ]

    def settings(self, overrides: dict[str, Any]) -> Settings:
        models = (self.defaults.model, *self.other_models)
        if overrides.get("model", models[0]) not in models:
            raise RecipeError(f"The model of {self.name} is one of: {', '.join(models)}.")
        return replace(self.defaults, **overrides)

    def arm(self, name: str, settings: Settings) -> Arm:
        """An arm of the recipe, or any optimizer of the package in the nearest arm's place."""
        known = dict(self.arms)
        if muon := known.get("sgd_momentum_muon", known.get("Muon")):
            known = {method: replace(muon, optimizer=method) for method in METHODS} | known
        if "adamw" in known:
            known["TraceLogRG"] = with_trace_log(known["adamw"])
        if name not in known:
            raise RecipeError(f"{self.name} has no arm {name!r}. It has: {', '.join(known)}.")
        return known[name]

    def _check(self, settings: Settings) -> None:
        is_text = self.defaults.context is not None
        applies = {"train_size": not is_text, "train_tokens": is_text}
        applies["log_gain"] = self.defaults.epochs is not None
        for key in ("epochs", "steps", "eval_every", "clients", "shards", "context", "vocabulary"):
            applies[key] = getattr(self.defaults, key) is not None
        for key, allowed in applies.items():
            if getattr(settings, key) and not allowed:
                raise RecipeError(f"--{key.replace('_', '-')} does not apply to {self.name}.")
        if self.defaults.model == "resnet18" and settings.micro_batch:
            raise RecipeError("Batch norm would see less of the batch: use --batch instead.")
        if settings.log_gain and settings.schedule != "constant":
            raise RecipeError(
                "--log-gain needs --constant-lr: a falling rate would flatten the slope."
            )

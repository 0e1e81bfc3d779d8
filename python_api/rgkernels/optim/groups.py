"""An optimizer's parameter groups: their defaults, their checks, and how they print."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from rgkernels.core.iteration import DEFAULT_COEFFICIENTS, Coefficients, plain_coefficients
from rgkernels.core.layout import Layout
from rgkernels.core.operands import Method, Settings
from rgkernels.optim.auxiliary import ADAMW_DEFAULTS, adamw_settings
from rgkernels.optim.hyperparameters import Group, group_layout, group_settings


class GroupedOptimizer(Optimizer):
    """Groups of matrices for `method`, and groups of anything else for AdamW."""

    method: ClassVar[Method]
    _own_defaults: Group = {}  # noqa: RUF012
    _adamw_defaults: ClassVar[Group] = ADAMW_DEFAULTS
    # These describe a run, not its state, so they are in no group and no checkpoint.
    process_group: Any = None
    gradients = "averaged"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = DEFAULT_COEFFICIENTS,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        precision: str = "auto",
        decoupled_weight_decay: bool = True,
        cautious_weight_decay: bool = False,
        seed: int = 0,
        process_group: Any = None,
        gradients: str = "averaged",
    ) -> None:
        """Every argument can also be set for each group, and changed between steps. A group with
        `use_muon=False` takes AdamW's step, with defaults of its own.

        Args:
            params: parameters, named parameters or groups.
            lr: the learning rate, a float or a one-element tensor.
            weight_decay: wd.
            momentum: mu.
            nesterov: the method sees M = (1 - mu) G + mu B, and not M = B.
            ns_coefficients: one triple, a triple for each step, or `"polar_express"`.
            eps: the floor of the norm that polar divides by.
            ns_steps: the number of Newton-Schulz steps.
            adjust_lr_fn: the rule that gives lambda from the matrix's shape.
            precision: `"auto"`, `"float32"` or `"exact"`, as for `rgkernels.polar`.
            decoupled_weight_decay: if false, wd W is added to the gradient instead.
            cautious_weight_decay: decay only the entries where D W >= 0.
            seed: keys the stochastic rounding of 16-bit parameters.
            process_group: the ranks that share the work of a step.
            gradients: `"averaged"` if DDP or FSDP2 has averaged them, or `"local"` to exchange only
                what the method needs.
        """
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": plain_coefficients(ns_coefficients),
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "precision": precision,
            "decoupled_weight_decay": decoupled_weight_decay,
            "cautious_weight_decay": cautious_weight_decay,
            "seed": seed,
            **self._own_defaults,
        }
        self._settings(defaults)
        if process_group is not None or gradients != self.gradients:
            self.process_group, self.gradients = process_group, gradients
        super().__init__(params, defaults)
        self._distribute()

    def add_param_group(self, param_group: Group) -> None:
        """As in torch. A group that is refused leaves the optimizer as it was."""
        given = set(param_group) if isinstance(param_group, dict) else set()
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        inherited = {key: group.pop(key) for key in self.defaults if key not in given}
        if group.get("use_muon", True):
            filled = {**inherited, "use_muon": True, **group, "method": self._method_name()}
            filled["ns_coefficients"] = plain_coefficients(filled["ns_coefficients"])
        else:
            filled = {**self._adamw_defaults, **group}
        self._check_group(len(self.param_groups), filled)
        group.update(filled)
        self.param_groups.append(group)

    def __repr__(self) -> str:
        """Each group's hyperparameters, and which parameters it holds."""
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            params = group["params"]
            size = sum(param.numel() for param in params)
            kind = self._method_name() if group["use_muon"] else "AdamW"
            lines.append(f"Parameter Group {number}: {kind}, {size:,} values")
            keys = sorted(group.keys() - {"params", "param_names", "method"})
            lines += [f"    {key}: {group[key]}" for key in keys]
            lines.append("    params:")
            names = [str(name) for name in group.get("param_names", range(len(params)))]
            width = max(map(len, names), default=0)
            for name, param in zip(names, params, strict=False):
                lines.append(f"        {name:{width}}  {tuple(param.shape)}")
        return "\n".join([*lines, ")"])

    def _distribute(self) -> None:
        """Act on `process_group` and `gradients`, once the constructor has made the groups."""
        if self.process_group is not None or self.gradients != "averaged":
            raise ValueError(f"{type(self).__name__} runs in one process only")

    def _settings(self, group: Group) -> Settings:
        return group_settings(group, self.method)

    def _layout(self, group: Group, shape: torch.Size) -> Layout:
        return group_layout(group, self.method, shape)

    @classmethod
    def _method_name(cls) -> str:
        """The name of the class that declares the method, which its subclasses share."""
        return next(base.__name__ for base in cls.__mro__ if "method" in vars(base))

    def _check_group(self, number: int, group: Group) -> None:
        """Raise unless the hyperparameters are sound and suit each parameter's shape."""
        if not group["use_muon"]:
            adamw_settings(group)
            return
        self._settings(group)
        for position, param in enumerate(group["params"]):
            try:
                self._layout(group, param.shape)
            except ValueError as error:
                raise self._blame(error, number, group, position) from None

    @contextmanager
    def _blaming(self, index: int) -> Iterator[None]:
        """Make an error say that it is about the optimizer's parameter number `index`."""
        try:
            yield
        except (ValueError, RuntimeError) as error:
            for number, group in enumerate(self.param_groups):
                if index < len(group["params"]):
                    raise self._blame(error, number, group, index) from None
                index -= len(group["params"])
            raise

    def _blame(self, error: Exception, number: int, group: Group, position: int) -> Exception:
        """`error`, saying which parameter it is about."""
        names = group.get("param_names")
        name = repr(names[position]) if names else f"{position} of group {number}"
        shape = tuple(group["params"][position].shape)
        return type(error)(
            f"{type(self).__name__} cannot take parameter {name}, of shape {shape}: {error}."
        )

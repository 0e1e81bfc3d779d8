"""timm's registry of optimizers."""

import glob
from functools import partial
from typing import Any

from torch import Tensor, nn

from rgkernels.optim.callers import local_of_caller
from rgkernels.optim.methods import METHODS
from rgkernels.optim.optimizer import MatrixOptimizer
from rgkernels.optim.routing.router import DEFAULT_ADAMW_LR, Group
from rgkernels.optim.routing.routes import GroupsOf


def register_timm() -> None:
    """Add each method to timm's optimizers, as `rgmuon`, `rgnormuon` and so on."""
    from timm.optim import OptimInfo
    from timm.optim._optim_factory import default_registry

    for title, method in METHODS.items():
        if (name := f"rg{title.lower()}") not in default_registry.list_optimizers():
            description = f"rgkernels' {title} for hidden matrices, and AdamW for the rest"
            build: Any = partial(_build, method)
            default_registry.register(
                OptimInfo(name, build, description, has_momentum=True, has_betas=True)
            )


def _build(
    method: type[MatrixOptimizer],
    params: Any,
    lr: float = 1e-3,
    weight_decay: float = 0.0,
    foreach: bool | None = None,  # the kernels always take many tensors at once
    **options: Any,
) -> MatrixOptimizer:
    """As with timm's own Muon, the rate and the decay mean what they do for AdamW."""
    keywords = {"adjust_lr_fn": "match_rms_adamw", "adamw_weight_decay": weight_decay}
    keywords |= {f"adamw_{k}" if k in ("betas", "eps") else k: v for k, v in options.items()}
    model = local_of_caller("create_optimizer", "model_or_params")  # timm passes only its groups
    if isinstance(model, nn.Module):
        params = GroupsOf(model, _named_groups(model, list(params)))
        marked = [group for group in params.groups if group.get("use_fallback")]
        exclude = options.get("exclude", ())
        keywords["exclude"] = [
            *([exclude] if isinstance(exclude, str) else exclude),
            *(glob.escape(name) for group in marked for name, _ in group["params"]),
        ]
    else:
        matches = keywords["adjust_lr_fn"] == "match_rms_adamw"
        keywords.setdefault("adamw_lr", lr if matches else DEFAULT_ADAMW_LR)
    return method(params, lr, weight_decay, **keywords)  # type: ignore[arg-type]


def _named_groups(model: nn.Module, params: list[Any]) -> list[Group]:
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}

    def named(given: Any) -> list[Any]:
        """A `param_group_fn` may give names itself, and parameters that are not the model's."""
        items = [given] if isinstance(given, Tensor) else given
        return [p if isinstance(p, tuple) else (names.get(p, "extra"), p) for p in items]

    groups = params if params and isinstance(params[0], dict) else [{"params": params}]
    return [group | {"params": named(group["params"])} for group in groups]

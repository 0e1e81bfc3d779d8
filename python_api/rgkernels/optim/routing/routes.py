"""How an optimizer that was given a model, or `adamw_lr`, routes what is added to it."""

import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from rgkernels.optim.routing.options import LAYOUT_KEYS
from rgkernels.optim.routing.router import DEFAULT_ADAMW_LR, Group, Router


class GroupsOf(NamedTuple):
    """A trainer's groups of named parameters, which the model that they come from will route."""

    model: nn.Module
    groups: list[Group]


class Routes:
    """All its groups have the method's rate, and AdamW's carry the `lr_ratio` to their own."""

    def __init__(self, model: nn.Module | None, defaults: Group, keywords: Group) -> None:
        self._lr = defaults["lr"]
        if keywords["adamw_lr"] is None:
            matches = defaults["adjust_lr_fn"] == "match_rms_adamw"
            keywords = keywords | {"adamw_lr": self._lr if matches else DEFAULT_ADAMW_LR}
        self._router = Router(**keywords, also_known=defaults)
        self._model = None if model is None else weakref.ref(model)
        self._defaults = list(defaults)

    @classmethod
    def asked_for(cls, params: Any, defaults: Group, keywords: Group) -> "Routes | None":
        if _is_model(params):
            return cls(params, defaults, keywords)
        if isinstance(params, GroupsOf):
            return cls(params.model, defaults, keywords)
        if keywords["adamw_lr"] is not None:
            return cls(None, defaults, keywords)
        usual = Router()
        changed = {
            "adamw_betas": tuple(keywords["adamw_betas"]) != usual.adamw_betas,
            "adamw_eps": keywords["adamw_eps"] != usual.adamw_eps,
        }
        if given := [key for key, value in (keywords | changed).items() if value]:
            raise ValueError(
                f"{given[0]} acts on routes, and there are none without a model or adamw_lr: pass "
                "the model itself, give adamw_lr, or give it to param_groups()"
            )
        return None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None}  # a copy has other parameters

    @property
    def model(self) -> nn.Module | None:
        return None if self._model is None else self._model()

    def first_groups(self, params: Any) -> list[Group]:
        """What the constructor's `params` become. Groups are split as they are added."""
        if _is_model(params):
            return list(map(self._at_one_rate, self._router.model_groups(params)))
        if isinstance(params, GroupsOf):
            return params.groups
        params = params if isinstance(params, Tensor | set) else list(params)
        if isinstance(params, list) and params and isinstance(params[0], dict):
            return params
        return list(map(self._at_one_rate, self._router.shape_groups(params)))

    def split(self, given: Group, taken: Collection[str]) -> list[Group]:
        """The groups that take a `given` one's parameters. Its keys overrule the routes' own."""
        if "use_muon" in given:
            if given["use_muon"]:
                return [given]
            group = {"betas": self._router.adamw_betas, "eps": self._router.adamw_eps, **given}
            if "lr" in given:
                return [group]
            return [self._at_one_rate(group | {"lr": self._router.adamw_lr})]
        items, names = given["params"], given.get("param_names")
        items = [items] if isinstance(items, Tensor) else items
        items = list(zip(names, items, strict=True)) if names else items
        params = [item[1] if isinstance(item, tuple) else item for item in items]
        if (model := self.model) is not None and set(params) <= set(model.parameters()):
            groups = self._router.model_groups(model, items, taken)
        else:
            groups = self._router.shape_groups(items, taken, whole=False)
        return overruled(list(map(self._at_one_rate, groups)), given, self._defaults)

    def _at_one_rate(self, group: Group) -> Group:
        if not group["use_muon"]:
            own, common = float(group["lr"]), float(self._lr)
            if own != common and not common:
                raise ValueError(
                    "AdamW's rate is kept as a ratio to lr, so lr cannot be 0: give the peak rate, "
                    "and let the schedule start from 0"
                )
            group.setdefault("lr_ratio", 1.0 if own == common else own / common)
            group["lr"] = _own_copy(self._lr)
        elif isinstance(self._lr, Tensor):
            group.setdefault("lr", self._lr.clone())
        return group


def overruled(groups: list[Group], given: Group, defaults: Collection[str]) -> list[Group]:
    """The `groups` that one was split into, with its keys. AdamW's take none of the method's."""
    of_the_method = {*defaults, "momentum_dtype", *LAYOUT_KEYS} - {"lr", "weight_decay"}
    keys = {key: value for key, value in given.items() if key not in ("params", "param_names")}
    for number, group in enumerate(groups):
        for key, value in keys.items():
            if key == "name" and len(groups) > 1:
                group[key] = f"{value}_{group.get(key, number)}"
            elif group["use_muon"] or key not in of_the_method:
                group[key] = _own_copy(value)
    return groups


def _is_model(params: object) -> bool:
    """A `ParameterList` is a module, but torch's optimizers take it for its parameters."""
    return isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList)


def _own_copy(value: Any) -> Any:
    """Schedulers write a tensor rate in place, so groups must not share one."""
    return value.clone() if isinstance(value, Tensor) else value

"""Making parameter groups complete, and adding them to an optimizer's."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rgkernels.core.iteration import plain_coefficients
from rgkernels.optim.hyperparameters import Group, checked_momentum_dtype
from rgkernels.optim.routing.names import distinct_name
from rgkernels.optim.routing.options import LAYOUT_KEYS, plain
from rgkernels.optim.routing.routes import Routes, overruled
from rgkernels.optim.schedules import base_rate

ADAMW_DEFAULTS: Group = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}
_MEMBERS = ("params", "param_names")


def make_plain(group: Group) -> Group:
    """Turn any other sequence or mapping into a tuple or a dict, so that `torch.load` reads it."""
    for key in group.keys() - _MEMBERS:
        if type(group[key]) not in (list, dict):
            group[key] = plain(group[key])
    if "ns_coefficients" in group:
        group["ns_coefficients"] = plain_coefficients(group["ns_coefficients"])
    if group.get("momentum_dtype") is not None:
        group["momentum_dtype"] = checked_momentum_dtype(group["momentum_dtype"])
    return group


def check(given: Group, others: Sequence[Group]) -> None:
    """torch's own checks, which list the parameters, and refuse one that the `others` have."""
    blank = Optimizer.__new__(Optimizer)
    blank.defaults, blank.param_groups = {}, list(others)
    Optimizer.add_param_group(blank, given)
    if any(getattr(param, "_fsdp_flattened", False) for param in given["params"]):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) flattens parameters, so their matrices are lost: "
            "shard the model with torch.distributed.fsdp.fully_shard (FSDP2) instead"
        )


def routed(
    given: Group,
    routes: Routes | None,
    listed: Sequence[Group],
    left_out: Sequence[Group],
    defaults: Group,
) -> list[Group]:
    """The groups that `given` becomes. Bare parameters that are known by name keep their routes."""
    taken = [group["name"] for group in listed if "name" in group]
    named = [group for group in (*listed, *left_out) if "param_names" in group]
    known, wanted = {param for group in named for param in group["params"]}, set(given["params"])
    if given.keys() & {"use_muon", "param_names"} or known.isdisjoint(wanted):
        return routes.split(given, taken) if routes else [given]
    homes = without(named, known - wanted)
    for home in homes:
        if "name" in home:
            home["name"] = distinct_name(home["name"], taken)
            taken.append(home["name"])
        if "lr" in given:  # which is the method's
            if not home["use_muon"] and defaults["lr"]:
                home.setdefault("lr_ratio", base_rate(home) / float(defaults["lr"]))
            home.pop("initial_lr", None)
    rests = without([given], known)
    others = [part for rest in rests for part in (routes.split(rest, taken) if routes else [rest])]
    return [*overruled(homes, given, defaults), *others]


def completed(group: Group, defaults: Group, adamw_defaults: Group, method: str) -> Group:
    """`group` with the keys that it lacks. AdamW's take none of the method's values."""
    if group.get("use_muon", True):
        return make_plain({**defaults, "use_muon": True, **group, "method": method})
    seed = {"seed": defaults["seed"]} if defaults["seed"] else {}
    return make_plain({**adamw_defaults, **seed, **group})


@contextmanager
def adding(listed: list[Group], added: list[Group], state: Mapping[Tensor, Any]) -> Iterator[None]:
    """Append groups, which take from the others any parameter that has no state.

    It is undone if the block raises.
    """
    params = [param for group in added for param in group["params"]]
    known = {param for group in listed for param in group["params"]}
    if any(param in known and state.get(param) for param in params):
        raise ValueError(
            "some parameters appear in more than one parameter group. add_param_group() takes over "
            "only those that have not stepped yet"
        )
    members = [{key: group[key] for key in _MEMBERS if key in group} for group in listed]
    for group in listed if known.intersection(params) else ():
        group.update(_members_without(group, set(params)))
    listed += added
    try:
        yield
    except BaseException:
        del listed[len(members) :]
        for group, before in zip(listed, members, strict=True):
            group.update(before)
        raise


def without(some: Iterable[Group], params: Collection[Tensor]) -> list[Group]:
    """Copies of the groups that have other parameters than `params`, with only those."""
    rests = (group | _members_without(group, set(params)) for group in some)
    return [group for group in rests if group["params"]]


def thawed(left_out: Sequence[Group], listed: Sequence[Group]) -> Iterator[Group]:
    """The groups that were left out and train by now, as far into the schedule as the first."""
    for group in left_out:
        if any(param.requires_grad for param in group["params"]):
            group = dict(group)
            if "name" in group:
                group["name"] = distinct_name(group["name"], [g.get("name", "") for g in listed])
            if listed[0].get("initial_lr"):
                group["initial_lr"] = base_rate(group)
                group["lr"] = listed[0]["lr"] * (base_rate(group) / base_rate(listed[0]))
            yield group


def described(
    listed: Sequence[Group], settings: Sequence[Any], params: Sequence[Tensor], own: Iterable[str]
) -> Iterator[str]:
    """What ranks must agree on: a line for each group, and for each of its `params`."""
    wanted = set(map(id, params))
    for number, (group, rule) in enumerate(zip(listed, settings, strict=True)):
        if isinstance(rule.lr, Tensor):  # on a GPU, where reading it would take a wait
            rule = rule._replace(lr=torch.nan)
        if getattr(rule, "direction", None):
            rule = rule._replace(direction=None)
        keys = {key: group.get(key) for key in ("adjust_lr_fn", *LAYOUT_KEYS, *own)}
        keys = {key: "a function" if callable(value) else value for key, value in keys.items()}
        yield f"group {number} with {rule} and {keys}"
        for position, param in enumerate(group["params"]):
            if id(param) in wanted:
                kind = f"{tuple(param.shape)} of {param.dtype}"
                yield f"parameter {position} of group {number}, {kind}"


def _members_without(group: Group, params: set[Tensor]) -> Group:
    kept = [position for position, param in enumerate(group["params"]) if param not in params]
    return {key: [group[key][position] for position in kept] for key in _MEMBERS if key in group}

"""A checkpoint that has names brings its own routes."""

from collections.abc import Sequence

from rgkernels.models.names import without_wrappers
from rgkernels.optim.routing.names import distinct_name
from rgkernels.optim.routing.options import LAYOUT_KEYS
from rgkernels.optim.routing.router import Group


def as_saved(
    own: Sequence[Group], saved: Sequence[Group]
) -> tuple[list[Group], list[Group]] | None:
    """The parameters in the saved groups, and the frozen ones that those lack in their own groups.

    Each of the former has the keys of a group of `own` that goes the same way, if there is one.
    None if the names cannot say, so that parameters are matched by position.
    """
    if not all("param_names" in group for group in own):
        return None
    if not all(map(_has_its_own_names, saved)):
        if len(own) >= len(saved) and any(isinstance(p, str) for g in saved for p in g["params"]):
            _check_routes(own, saved)
        return None
    homes = {
        _clean(name): (group, name, param)
        for group in own
        for name, param in zip(group["param_names"], group["params"], strict=True)
    }
    wanted = [[_clean(name) for name in group["param_names"]] for group in saved]
    listed = {name for names in wanted for name in names}
    is_whole = all(name in listed or not home[2].requires_grad for name, home in homes.items())
    if not (
        is_whole and listed <= homes.keys() and len(homes) == sum(len(g["params"]) for g in own)
    ):
        return None

    groups: list[Group] = []
    for names, route in zip(wanted, saved, strict=True):
        use_muon = route.get("use_muon", "betas" not in route)
        near = (*(homes[name][0] for name in names), *own)
        keys = dict(next((g for g in near if g["use_muon"] == use_muon), {"use_muon": use_muon}))
        for key in LAYOUT_KEYS if "use_muon" in route else ():
            keys.pop(key, None)
        if "name" in keys:
            keys["name"] = distinct_name(keys["name"], [g["name"] for g in groups if "name" in g])
        groups.append(keys | _members([homes[name][1:] for name in names]))
    left_out = [
        group
        | _members([home[1:] for n, home in homes.items() if home[0] is group and n not in listed])
        for group in own
    ]
    return groups, [group for group in left_out if group["params"]]


def _members(pairs: Sequence[tuple[str, object]]) -> Group:
    return {"param_names": [name for name, _ in pairs], "params": [param for _, param in pairs]}


def _clean(name: object) -> str:
    return without_wrappers(str(name)).removeprefix("module.")


def _has_its_own_names(saved: Group) -> bool:
    """`set_optimizer_state_dict` puts the loading optimizer's names in "params", having matched
    the state by them, beside the `param_names` that were saved."""
    if "param_names" not in saved or len(saved["params"]) != len(saved["param_names"]):
        return False
    return all(
        not isinstance(entry, str) or entry.endswith(_clean(name))
        for entry, name in zip(saved["params"], saved["param_names"], strict=True)
    )


def _check_routes(own: Sequence[Group], saved: Sequence[Group]) -> None:
    """Raise if a parameter that trains now goes another way than it did."""

    def route(group: Group) -> Group:
        return {key: group[key] for key in ("use_muon", *LAYOUT_KEYS) if key in group}

    before = {
        _clean(name): route(group) for group in saved for name in group.get("param_names", ())
    }
    options = {}
    for group, loaded in zip(own, saved, strict=False):
        # Of saved groups that fall on one of ours, only the last arrives.
        unseen = {"use_muon": not group["use_muon"]} if "param_names" in loaded else route(group)
        for name, param in zip(group["param_names"], group["params"], strict=True):
            was = before.get(_clean(name), unseen)
            if param.requires_grad and param.ndim > 1 and was != route(group):
                options[name] = was
    if options:
        raise ValueError(
            "The checkpoint routes some parameters otherwise, and torch.distributed.checkpoint "
            f"cannot regroup them. Build the optimizer with options={options}"
        )

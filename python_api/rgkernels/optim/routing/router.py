"""From the reading of each parameter, and the user's patterns, to parameter groups."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from rgkernels.models.attention import head_splits
from rgkernels.models.from_modules import unwrapped
from rgkernels.models.names import without_wrappers
from rgkernels.models.reading import Reading, Role, read_model, read_shape, read_shapes
from rgkernels.optim.routing.names import distinct_name, generated
from rgkernels.optim.routing.options import LAYOUT_KEYS, check_keys, plain

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]]

DEFAULT_ADAMW_LR = 3e-4


class Router:
    """The keywords of `param_groups`, checked and kept, for any number of models or parameters.

    `also_known` are the group keys of a method of one's own, which are then no slips.
    """

    def __init__(
        self,
        *,
        adamw_lr: float | Tensor | None = None,
        adamw_betas: Sequence[float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        adamw_weight_decay: float = 0.0,
        exclude: Iterable[str] | None = (),
        options: Mapping[str, Mapping[str, Any]] | None = None,
        split_heads: bool = False,
        also_known: Collection[str] = (),
    ) -> None:
        self.adamw_lr = DEFAULT_ADAMW_LR if adamw_lr is None else plain(adamw_lr)
        self.adamw_betas = plain(adamw_betas)
        self.adamw_eps = plain(adamw_eps)
        self.adamw_weight_decay = plain(adamw_weight_decay)
        self.split_heads = split_heads
        excluded = [exclude] if isinstance(exclude, str) else exclude or ()
        self.patterns: list[tuple[str, Group]] = [(glob, {"use_muon": False}) for glob in excluded]
        self.patterns += _checked(plain(options or {}), also_known)
        for pattern, _ in self.patterns:
            if not isinstance(pattern, str):
                raise TypeError(
                    "exclude and options take patterns of names, such as 'head.*', "
                    f"not a {type(pattern).__name__}"
                )

    def model_groups(
        self, model: nn.Module, only: Params | None = None, taken: Collection[str] = ()
    ) -> list[Group]:
        """Groups for the model, or for `only` some of its parameters. None has a `taken` name."""
        readings = read_model(model)
        splits = head_splits(model) if self.split_heads else {}
        if self.split_heads and not splits:
            raise ValueError(
                f"split_heads found nothing to split in {type(model).__name__}: no module with "
                "query, key and value projections and a count of heads such as num_heads. Name "
                'the weights instead, as in options={"*.qkv.weight": {"split": 3 * heads}}'
            )
        inner, prefix = unwrapped(model)
        spellings = {param: list(reading.names) for param, reading in readings.items()}
        for name, registered in inner.named_parameters(remove_duplicate=False):
            spellings[registered].append(prefix + name)
        chosen = self._chosen(spellings, every_pattern_matches=True)
        for param, split in splits.items():
            chosen[param].setdefault("split", split)
        if only is not None:
            wanted = _names_by_param(only)
            if strangers := [param for param in wanted if param not in readings]:
                raise ValueError(
                    f"A parameter of shape {tuple(strangers[0].shape)} is not one of "
                    f"{type(model).__name__}'s"
                )
            readings = {param: readings[param] for param in wanted}
        return self._groups(readings, chosen, taken)

    def shape_groups(
        self, params: Params, taken: Collection[str] = (), whole: bool = True
    ) -> list[Group]:
        """Groups for parameters without their model, by shape, and by name if they have names.

        If they are not the `whole` of what the patterns are for, a pattern may match nothing.
        """
        if whole and self.split_heads:
            raise ValueError("split_heads reads the model's attention: pass the model itself")
        given = _names_by_param(params)
        if not all(given.values()):
            if any(given.values()):
                raise ValueError("Either every parameter has a name, or none has")
            if whole and self.patterns:
                raise ValueError(
                    "exclude and options match names: pass the model or model.named_parameters()"
                )
            return self._groups({p: read_shape(p.shape) for p in given}, defaultdict(dict), taken)
        by_name = read_shapes({name: p.shape for p, names in given.items() for name in names})
        readings = {}
        for param, names in given.items():
            uses = [by_name[name] for name in names if by_name[name].shape == param.shape]
            reading = min(uses or [read_shape(param.shape)], key=lambda r: r.role is Role.HIDDEN)
            readings[param] = replace(reading, names=tuple(names))
        spellings = {p: [*names, *map(without_wrappers, names)] for p, names in given.items()}
        return self._groups(readings, self._chosen(spellings, whole), taken)

    def _chosen(
        self, spellings: dict[Tensor, list[str]], every_pattern_matches: bool
    ) -> dict[Tensor, Group]:
        """The keys that the patterns give each parameter."""
        chosen: dict[Tensor, Group] = defaultdict(dict)
        for pattern, keys in self.patterns:
            matches = [
                param
                for param, names in spellings.items()
                if any(fnmatchcase(name, pattern) for name in names)
            ]
            if every_pattern_matches and not matches:
                examples = [names[0] for names in spellings.values()][len(spellings) // 2 :][:2]
                raise ValueError(
                    f"The pattern {pattern!r} matches no parameter. It must match a whole name, "
                    f"like {' or '.join(map(repr, examples))}; * stands for any text"
                )
            for param in matches:
                chosen[param].update(keys)
        return chosen

    def _groups(
        self, readings: dict[Tensor, Reading], chosen: dict[Tensor, Group], taken: Collection[str]
    ) -> list[Group]:
        groups: dict[tuple[bool, bool, str], Group] = {}
        for param, reading in readings.items():
            if not (param.is_floating_point() or param.is_complex()):
                continue  # a quantised weight can never have a gradient
            if param.ndim < 2:  # whatever its name suggests
                reading = replace(reading, role=Role.VECTOR)
            keys = self._keys(param, reading, chosen[param])
            kind = not keys["use_muon"], reading.role is Role.VECTOR, repr(sorted(keys.items()))
            if kind not in groups:
                # Schedulers write a tensor rate in place, so groups must not share one.
                own = {key: v.clone() if isinstance(v, Tensor) else v for key, v in keys.items()}
                groups[kind] = {"params": [], "name": _title(reading, keys, chosen[param]), **own}
            groups[kind]["params"].append(param)
            if reading.names:
                groups[kind].setdefault("param_names", []).append(reading.name)
        ordered = [groups[kind] for kind in sorted(groups, key=lambda kind: kind[:2])]
        used = set(taken)
        for group in ordered:
            group["name"] = distinct_name(group["name"], used)
            used.add(group["name"])
        return ordered

    def _keys(self, param: Tensor, reading: Reading, own: Group) -> Group:
        is_laid_out = reading.role is Role.UNKNOWN and "batch_dims" in own
        is_hidden = (reading.role is Role.HIDDEN or is_laid_out) and not param.is_complex()
        if own.get("use_muon", is_hidden):
            # What the user sends here in spite of its role is a stack, unless they say otherwise.
            stack = {"batch_dims": 1} if param.ndim == 3 and not reading.is_layer else {}
            return {"use_muon": True, **reading.layout_keys, **stack, **own}
        return {
            "use_muon": False,
            "lr": self.adamw_lr,
            "betas": self.adamw_betas,
            "eps": self.adamw_eps,
            "weight_decay": 0.0 if reading.role is Role.VECTOR else self.adamw_weight_decay,
            **{key: value for key, value in own.items() if key not in LAYOUT_KEYS},
        }


def _title(reading: Reading, keys: Group, own: Group) -> str:
    """A group's name: where it goes, and which keys set it apart, as in `hidden_split`."""
    if not keys["use_muon"]:
        words = ["adamw_vectors" if reading.role is Role.VECTOR else "adamw"]
    else:
        words = ["hidden", *["stacked"] * bool(keys.get("batch_dims"))]
        words += ["conv1d"] * (keys.get("batch_dims") == 0 and len(reading.shape) == 3)
        words += [key for key in ("transposed", "split") if keys.get(key)]
    return generated("_".join(words + sorted(own.keys() - {"use_muon", *LAYOUT_KEYS})))


def _checked(options: Any, also_known: Collection[str]) -> list[tuple[str, Group]]:
    if not isinstance(options, dict) or not all(isinstance(v, dict) for v in options.values()):
        raise TypeError(
            'options maps patterns of names to group keys, as in {"*.qkv.weight": {"split": 3}}, '
            f"but is {options!r}"
        )
    for pattern, keys in options.items():
        check_keys(keys, also_known)
        if keys.keys() & {"params", "param_names"}:
            raise ValueError(f"The options for {pattern!r} cannot set params or param_names")
    return list(options.items())


def _names_by_param(params: Params) -> dict[Tensor, list[str]]:
    """Each parameter once, with the names that it was given, if any."""
    if isinstance(params, set | frozenset):
        raise TypeError("The order of a set changes between runs: pass the parameters as a list")
    found: dict[Tensor, list[str]] = {}
    for item in [params] if isinstance(params, Tensor) else params:
        *names, param = item if isinstance(item, tuple) else [item]
        if not isinstance(param, Tensor):
            raise TypeError(
                f"Expected parameters or (name, parameter) pairs, not a {type(param).__name__}"
            )
        if nn.parameter.is_lazy(param):
            raise ValueError("A parameter has no shape yet: run one forward pass first")
        found.setdefault(param, []).extend(map(str, names))
    return found

"""Show the learning-rate rules of adjust_lr_fn, compare them on a model, or measure their basis.

A step is lr * lambda * D. The rule gives lambda for a matrix of fan-out m and fan-in n.
"""

import argparse
import statistics
from collections import defaultdict

import torch

import rgkernels
from rgkernels.bench.workloads import Data, Shape, resnet18_layers, shape_text
from rgkernels.cli.output import say, show_table
from rgkernels.cli.shapes import add_shape_arguments, users_layers
from rgkernels.core.rate_rules import RULES, Family, multiplier

_FAMILIES: dict[Family, str] = {
    "lmo": "lmo family: Muon, MuonUSign, NorMuon and the EF21 methods",
    "sign": "sign family: SignSGD, SignMuon and MuonSign",
}
# lambda for the lmo family and for the sign family, as `rgkernels.core.rate_rules` computes it.
FORMULAS = {
    "unit-gain": ("sqrt(max(1,m/n))", "1/sqrt(n)"),
    "match_rms_adamw": ("0.2*sqrt(max(m,n))", "0.2"),
    "spectral_unclamped": ("sqrt(m/n)", "an error"),
    "mup": ("sqrt(max(1,m/n))", "1/n"),
    "legacy": ("sqrt(max(1,m/n))", "1"),
    "none": ("1", "1"),
    "mishra-analysis": ("1/sqrt(min(m,n))", "1/sqrt(m*n)"),
    "power:p,q": ("sqrt(max(1,m/n))", "n**-p * m**-q"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--compare", action="store_true", help="lambda for each layer (default: of ResNet-18)")
    add(
        "--measure",
        action="store_true",
        help="the spectral norm of sign(polar(M)) against sqrt(m) + sqrt(n)",
    )
    add("--rules", nargs="+", metavar="RULE", help="compare only these, such as mup power:0.75")
    add_shape_arguments(parser)


def run(args: argparse.Namespace) -> None:
    layers = users_layers(args)
    compare = args.compare or args.rules or (layers and not args.measure)
    layers = layers or resnet18_layers()
    if compare:
        _compare(layers, args.rules or list(RULES))
    if args.measure:
        _measure(layers)
    if not compare and not args.measure:
        _list_rules()


def _list_rules() -> None:
    rows = [[name, *formulas] for name, formulas in FORMULAS.items()]
    title = "lambda for a matrix of fan-out m and fan-in n"
    show_table(title, ["adjust_lr_fn", "lmo family", "sign family"], rows, text=(0, 1, 2))
    rows = [[name, rule.assumes] for name, rule in RULES.items()]
    rows.append(["power:p,q", "You have fitted the exponents yourself; power:p has q = 0."])
    show_table("What each assumes", ["adjust_lr_fn", ""], rows, text=(0, 1))
    for members in _FAMILIES.values():
        say(f"The {members}.")
    say('None, the default, and "original" both mean unit-gain.')


def _compare(layers: dict[str, Shape], rules: list[str]) -> None:
    tables = []  # all are made before any is shown, since a rule may be refused
    for family, title in _FAMILIES.items():
        # Rules that agree on every layer share a column.
        columns = defaultdict(list)
        for rule in rules:
            if rule not in RULES or getattr(RULES[rule], family):
                scale = multiplier(rule, family)
                values = tuple(f"{scale(*shape[-2:]):.3g}" for shape in layers.values())
                columns[values].append(rule.replace("_", "_\n").replace("-a", "-\na"))
        if columns:
            headers = ["layer", "m x n", *("\n= ".join(names) for names in columns.values())]
            rows = zip(layers, map(shape_text, layers.values()), *columns, strict=True)
            tables.append((f"lambda, {title}", headers, rows))
    for table in tables:
        show_table(*table)


def _measure(layers: dict[str, Shape]) -> None:
    shapes = list(dict.fromkeys(shape[-2:] for shape in layers.values()))
    _, momenta = Data(torch.device("cpu"), gradients="gaussian").draw(shapes)
    expected = [m**0.5 + n**0.5 for m, n in shapes]
    columns = []
    for precision in ("exact", "auto"):
        signs = (o.sign() for o in rgkernels.polar(momenta, precision=precision))
        ratios = [
            float(torch.linalg.matrix_norm(s, 2)) / e for s, e in zip(signs, expected, strict=True)
        ]
        columns.append([f"{ratio:.3f}" for ratio in (*ratios, statistics.mean(ratios))])
    labels = [*map(shape_text, shapes), "mean"], [*(f"{e:.1f}" for e in expected), ""]
    show_table(
        "The spectral norm of sign(polar(M)) over sqrt(m) + sqrt(n), for a Gaussian M",
        ["m x n", "sqrt(m) + sqrt(n)", "exact polar", "five steps"],
        zip(*labels, *columns, strict=True),
    )
    say("Independent signs would give about 1 for every shape, as unit-gain assumes.")

import math

import pytest

from rgkernels.cli.scaling import FORMULAS
from rgkernels.core.rate_rules import RULES, multiplier


def rows(out, start):
    return [line.split() for line in out.splitlines() if line.startswith(start)]


def test_every_rule_is_listed_with_what_it_assumes(command):
    out = " ".join(command("scaling").split())
    assert all(f"{name} {rule.assumes}" in out for name, rule in RULES.items())


@pytest.mark.parametrize("name", [*RULES, "power:p,q"])
@pytest.mark.parametrize(("m", "n"), [(48, 10), (10, 48)])
def test_the_printed_formulas_are_the_ones_that_run(name, m, n):
    rule = name.replace("p,q", "0.7,0.2")
    for family, formula in zip(("lmo", "sign"), FORMULAS[name], strict=True):
        if formula == "an error":
            with pytest.raises(ValueError, match="not defined"):
                multiplier(rule, family)
        else:
            value = eval(formula, {"sqrt": math.sqrt, "m": m, "n": n, "p": 0.7, "q": 0.2})
            assert multiplier(rule, family)(m, n) == pytest.approx(value)


def test_compare_shows_each_layer_of_resnet18_for_both_families(command):
    layers = rows(command("scaling --compare"), ("layer1", "layer2", "layer3", "layer4"))
    assert len(layers) == 2 * 19
    assert layers[6] == ["layer2.0.downsample", "128x64", "1.41", "2.26", "1.41", "1", "0.125"]
    assert layers[19 + 6][2:] == ["0.125", "0.2", "0.0156", "1", "0.011"]


def test_compare_takes_the_users_shapes_and_rules(command):
    out = command("scaling --compare --shapes 64x4x2x2 --rules power:0.25 spectral_unclamped")
    assert rows(out, "1 ") == [["1", "64x16", "2"], ["1", "64x16", "0.5"]]
    assert "is not supported" in command.error("scaling --rules adam")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--rules power:-1e9", "range of float32"),
        ("--rules power:0.5,1e9", "range of float32"),
        ("--shapes 99999999999999999999x2", "too large"),
        ("--shapes 2x2:99999999999999999999", "too large"),
    ],
)
def test_a_number_out_of_range_is_one_line(command, options, cause):
    assert cause in command.error(f"scaling {options}")


def test_the_measured_norm_is_a_little_under_that_of_independent_signs(command):
    out = command("scaling --measure")
    ((_, exact, five_steps),) = rows(out, "mean")
    assert 0.9 < float(exact) < 0.93 < float(five_steps) < 0.96
    ratios = [float(row[2]) for row in rows(out, ("64x", "128x", "256x", "512x"))]
    assert len(ratios) == 10
    assert max(ratios) / min(ratios) < 1.09

"""The learning-rate rules, as the optimizers apply them."""

import pytest
import torch

from tests.optim.method_runs import Run, direction, each_method, gaussians
from tests.optim.oracle import SIGN_FAMILY

# lambda for 36 x 4 and for 4 x 36: in the lmo family, then in the sign family.
LAMBDAS = {
    None: ((3, 1), (1 / 2, 1 / 6)),
    "original": ((3, 1), (1 / 2, 1 / 6)),
    "unit-gain": ((3, 1), (1 / 2, 1 / 6)),
    "match_rms_adamw": ((1.2, 1.2), (0.2, 0.2)),
    "spectral_unclamped": ((3, 1 / 3), None),
    "mup": ((3, 1), (1 / 4, 1 / 36)),
    "legacy": ((3, 1), (1, 1)),
    "mishra-analysis": ((1 / 2, 1 / 2), (1 / 12, 1 / 12)),
    "power:1.5": ((3, 1), (1 / 8, 1 / 216)),
    "power:1,0.5": ((3, 1), (1 / 24, 1 / 72)),
}


@each_method
@pytest.mark.parametrize("rule", LAMBDAS)
def test_a_rule_multiplies_the_step_by_its_lambda(device, method, rule):
    (tall,) = gaussians(1, 36, 4, device=device)
    lambdas = LAMBDAS[rule][method in SIGN_FAMILY]
    if lambdas is None:
        with pytest.raises(ValueError, match="not defined for methods that end in a sign"):
            Run(method, tall, adjust_lr_fn=rule)
        return
    for gradient, expected in zip((tall, tall.T), lambdas, strict=True):
        torch.testing.assert_close(
            direction(method, gradient, adjust_lr_fn=rule), expected * direction(method, gradient)
        )


@pytest.mark.parametrize("method", ["Muon", "MuonUSign", "EF21MuonUSign", "NorMuon", *SIGN_FAMILY])
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 50), (50, 1), (40, 40), (16, 144), (96, 24), (64, 1, 3, 3)]
)
def test_unit_gain_holds_for_every_shape(device, method, shape):
    (gradient,) = gaussians(1, *shape, device=device)
    step = direction(method, gradient, adjust_lr_fn=None, precision="exact")
    assert float(step.norm()) / shape[0] ** 0.5 == pytest.approx(1)


@pytest.mark.parametrize("shape", [(), (7,)])
def test_signsgd_takes_scalars_and_vectors_with_lambda_one(device, shape):
    (gradient,) = gaussians(1, *shape, device=device)
    assert torch.equal(direction("SignSGD", gradient, adjust_lr_fn="mup"), gradient.sign())


@pytest.mark.parametrize("rule", ["rms", "power:", "power:a", "power:1,2,3", "power:nan"])
def test_an_unknown_rule_is_refused_with_the_choices(rule):
    with pytest.raises(ValueError, match="unit-gain"):
        Run("SignMuon", torch.zeros(3, 3), adjust_lr_fn=rule)

"""EF21MuonSign's two models."""

import pytest
import torch

from tests.optim.method_runs import Run, gaussians


@pytest.fixture
def runs(device):
    """EF21MuonSign after four steps, the exact model that it should hold, and a next gradient."""
    start, *gradients, following = gaussians(6, 12, 20, device=device)
    run = Run("EF21MuonSign", start, lr=0.1)
    run.feed(*gradients)
    return run, Run("EF21MuonUSign", start, lr=0.1).feed(*gradients), following


def test_using_exact_lends_the_exact_model_and_puts_the_other_back(runs):
    run, exact, _ = runs
    broadcast = run.weight
    assert (broadcast - exact).abs().max() > 1e-3
    with run.optimizer.using_exact():
        torch.testing.assert_close(run.weight, exact)
    assert torch.equal(run.weight, broadcast)


def test_an_exception_inside_using_exact_still_puts_the_weights_back(runs):
    run, _, gradient = runs
    broadcast = run.weight
    with pytest.raises(ZeroDivisionError), run.optimizer.using_exact():
        raise ZeroDivisionError
    assert torch.equal(run.weight, broadcast)
    assert not torch.equal(run.feed(gradient), broadcast)


def test_a_step_inside_using_exact_raises_and_changes_nothing(runs):
    run, exact, gradient = runs
    state = {key: value.clone() for key, value in run.state.items()}
    with run.optimizer.using_exact():
        with pytest.raises(RuntimeError, match="inside using_exact"):
            run.feed(gradient)
        with pytest.raises(RuntimeError, match="inside using_exact"):
            run.optimizer.restore_exact()
        torch.testing.assert_close(run.weight, exact)
    torch.testing.assert_close(run.state, state, rtol=0, atol=0)


def test_restore_exact_installs_the_exact_model_once(runs):
    run, exact, _ = runs
    for _ in range(2):
        run.optimizer.restore_exact()
        torch.testing.assert_close(run.weight, exact)
        assert not run.state["exact_residual"].any()


def test_before_any_step_the_two_models_are_one(device):
    (start,) = gaussians(1, 4, 4, device=device)
    run = Run("EF21MuonSign", start)
    with run.optimizer.using_exact():
        assert torch.equal(run.weight, start)


def test_the_broadcast_model_moves_by_one_bit_an_entry(runs):
    run, _, gradient = runs
    before = run.weight
    sizes = (run.feed(gradient) - before).abs()
    torch.testing.assert_close(sizes, sizes.mean().expand_as(sizes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_the_broadcast_model_does_not_disturb_the_exact_one(device, dtype):
    start, *gradients = gaussians(11, 12, 20, device=device, dtype=dtype)
    options = {"lr": 1e-4, "momentum": 0.0, "precision": "float32"}
    narrow = Run("EF21MuonSign", start, **options)
    exact = narrow.feed(*gradients).float() + narrow.state["exact_residual"]
    torch.testing.assert_close(
        exact, Run("EF21MuonUSign", start.float(), **options).feed(*gradients)
    )

import pytest
import torch
from pytest import approx  # noqa: PT013

from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.schedules import cosine, scheduled


def keys_at(recipe, arm, t, total, role="hidden", **overrides):
    run = RECIPES[recipe].runs([arm], **overrides)[0]
    return scheduled(run, run.optimization.groups[role], t, total)


def test_cosine_passes_through_its_corners():
    rates = [cosine(t, total=9, warmup=4, peak=1.0, floor=0.2) for t in (0, 3, 4, 6, 8)]
    assert rates == approx([0.25, 1.0, 1.0, 0.6, 0.2])
    assert cosine(0, total=1, warmup=0, peak=1.0, floor=0.2) == 1.0


@pytest.mark.parametrize(
    ("recipe", "arm", "role", "total", "warmup", "peak", "floor"),
    [
        ("mnist-mlp3", "sgd_momentum", "hidden", 12_900, 860, 0.05, 5e-4),
        ("mnist-mlp3", "adamw", "hidden", 12_900, 430, 1e-3, 1e-5),
        ("mnist-mlp3", "sgd_momentum_muon", "hidden", 12_900, 860, 0.02, 0.002),
        ("mnist-mlp3", "SignMuon", "outer", 12_900, 860, 3e-4, 3e-5),
        ("mnist-trace-log", "TraceLogRG", "hidden", 8600, 1, 1e-3, 1e-3),
        ("nanogpt", "sgd_momentum", "hidden", 1221, 122, 0.05, 0.005),
        ("nanogpt", "adamw", "hidden", 1221, 12, 6e-4, 6e-5),
        ("nanogpt", "sgd_momentum_muon", "hidden", 1221, 61, 0.02, 0.002),
    ],
)
def test_arms_warm_up_to_their_peak_and_end_on_their_floor(
    recipe, arm, role, total, warmup, peak, floor
):
    rates = [keys_at(recipe, arm, t, total, role)["lr"] for t in (0, warmup - 1, total - 1)]
    assert rates == approx([peak / warmup, peak, floor])


def test_the_image_schedules_move_by_epoch():
    updates = (0, 351, 352, 4 * 352, 299 * 352)
    rates = [keys_at("cifar-vit", "sgd_momentum", t, 300 * 352)["lr"] for t in updates]
    assert rates == approx([0.02, 0.02, 0.04, 0.1, 0.001])


@pytest.mark.parametrize(("role", "peak"), [("hidden", 0.1), ("outer", 1e-3)])
@pytest.mark.parametrize(
    ("recipe", "periods", "updates"), [("cifar-resnet", 75, 3), ("federated", 2000, 1)]
)
def test_the_eight_methods_anneal_as_torch_does_and_never_reach_0(
    recipe, periods, updates, role, peak
):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=peak)
    annealing, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, periods), []
    for _ in range(periods):
        expected += annealing.get_last_lr() * updates
        optimizer.step()
        annealing.step()
    (run,) = RECIPES[recipe].runs(["Muon"], [0])
    group, total = run.optimization.groups[role], periods * updates
    rates = [scheduled(run, group, t, total)["lr"] for t in range(total)]
    assert rates == approx(expected)
    assert rates[-1] > 0


@pytest.mark.parametrize(
    ("t", "share", "momentum", "decay"),
    [
        (0, 1 / 40, 0.85, 0.28),
        (39, 1, 0.8617, 0.279835),
        (400, 1, 0.97, 0.262951),
        (882, 1, 0.97, 0.203559),
        (1701, 0.525, 0.935, 0.066850),
        (2520, 0.05, 0.90, 0),
    ],
)
def test_nanochats_three_schedules_pass_through_their_corners(t, share, momentum, decay):
    expected = {"lr": 0.02 * share, "momentum": momentum, "weight_decay": decay}
    assert keys_at("nanochat", "NorMuon", t, 2520) == approx(expected, abs=1e-6)
    assert keys_at("nanochat", "NorMuon", t, 2520, "embedding") == approx({"lr": 0.3 * share})


@pytest.mark.parametrize(
    ("model", "context", "tokens", "steps"),
    [("d12", 2048, 2**19, 2520), ("d4", 512, 32_768, 4224), ("d24", 2048, 2**20, 8352)],
)
def test_nanochats_profiles_follow_from_the_depth(model, context, tokens, steps):
    settings = RECIPES["nanochat"].settings({"model": model})
    assert (settings.context, settings.batch * context, settings.steps) == (context, tokens, steps)


def test_nanochats_rates_and_decay_scale_with_batch_and_width():
    groups = RECIPES["nanochat"].runs(model="d4")[0].optimization.groups
    assert {role: group.lr for role, group in groups.items()} == approx(
        {
            **dict.fromkeys(("hidden", "mlp_inputs", "value_gates"), 0.02 / 4),
            "head": 0.008 / 4 * 3**0.5,
            "embedding": 0.3 / 4 * 3**0.5,
            "value_embeddings": 0.15 / 4 * 3**0.5,
            "stream_scales": 0.005 / 4,
            "input_scales": 0.5 / 4,
            "smear_and_backout": 0.2,
        }
    )
    decay = 0.28 / 4 * 110_100_912 / 11_534_384
    assert groups["hidden"].options["weight_decay"] == approx(decay)
    assert groups["mlp_inputs"].options["weight_decay"] == approx(2 * decay)

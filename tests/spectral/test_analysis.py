import itertools
import math
import operator
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pytest
import torch
from torch import nn

from rgkernels.spectral import analyze, watcher
from rgkernels.spectral.eigenvalues import eigenvalues_of
from rgkernels.spectral.shells import shell_columns
from rgkernels.spectral.side_effects import fixed_shuffles, silence
from tests import trace_log_reference as reference
from tests.trace_log_reference import needs_weightwatcher

WATCHED = ["alpha", "detX_num", "num_pl_spikes", "ERG_gap"]
WATCHED += ["D", "sigma", "xmin", "alpha_weighted", "stable_rank"]


class Conv1D(nn.Module):
    """As in `transformers`."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 48))


def zoo():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(40, 16),
            "conv1": nn.Conv1d(8, 16, 3),
            "conv2": nn.Conv2d(4, 20, 3),
            "attention": nn.MultiheadAttention(16, 2),
            "gpt": Conv1D(),
            "norm": nn.LayerNorm(16),
            "head": nn.Linear(16, 40),
        }
    )
    model.head.weight = model.embed.weight
    model.again = model.gpt
    return model


ZOO = [
    "conv1.weight",
    "conv2.weight",
    "attention.in_proj_weight",
    "attention.out_proj.weight",
    "gpt.weight",
]


@needs_weightwatcher
def test_modules_names_and_a_state_dict_give_the_same_table_and_name_what_is_left_out():
    model = zoo()
    table = analyze(model, randomize=False)
    for other in (model.named_parameters(), model.state_dict()):
        same = analyze(other, randomize=False)
        assert same.equals(table)
        assert list(same.attrs["left_out"]) == list(table.attrs["left_out"]) == ["embed.weight"]


@needs_weightwatcher
def test_each_expert_and_each_recurrent_weight_has_a_row():
    model = nn.LSTM(12, 10)
    model.moe = nn.Module()
    model.moe.experts = nn.Parameter(torch.randn(8, 48, 16))
    model.other = nn.Module()
    model.other.q = nn.Parameter(torch.randn(24, 3, 16))
    table = analyze(model, randomize=False)
    experts = {f"moe.experts[{number}]": one for number, one in enumerate(model.moe.experts)}
    assert list(table.index) == ["weight_ih_l0", "weight_hh_l0", *experts, "other.q"]
    assert table.loc[list(experts)].equals(analyze(experts, randomize=False))
    assert table.status.tolist() == ["ok"] * 10 + ["its layout is unknown"]


@needs_weightwatcher
def test_every_kind_of_layer_is_analyzed_as_its_flattened_matrix():
    model = zoo()
    table = analyze(model, randomize=False)
    assert list(table.index) == ZOO
    assert (table.status == "ok").all()
    assert "num_traps" not in table
    flat = analyze({"conv2.weight": model.conv2.weight.flatten(1)}, randomize=False)
    assert flat.equals(table.loc[["conv2.weight"]])


@needs_weightwatcher
def test_the_values_are_weightwatchers_own():
    layer = nn.Linear(90, 60)
    layer.weight.data = reference.with_singular_values(torch.arange(1.0, 61) ** -0.4, 60, 90)
    layer.weight.data[3, 5] = 4.0  # one large entry survives the shuffle, as a trap
    row = analyze(layer).loc["weight"]
    with silence(), fixed_shuffles():
        import weightwatcher

        own = weightwatcher.WeightWatcher(model=nn.Sequential(layer))
        own = own.analyze(ERG=True, randomize=True, savefig=False).iloc[0]
    columns = [*WATCHED, "num_traps"]
    assert row[columns].tolist() == pytest.approx(own[columns].tolist(), rel=1e-9)
    assert row.num_traps > 0
    assert row.midpoint_rank == (max(own.num_pl_spikes, 3) + max(own.detX_num, 3)) // 2
    expected = reference.coordinate(layer.weight.detach(), row.midpoint_rank)
    assert row.midpoint_residual == pytest.approx(float(expected))


@pytest.mark.parametrize("decades", [1, 5, 10])
def test_the_eigenvalues_are_an_svds_however_steep(decades):
    matrix = reference.with_singular_values(torch.logspace(0, -decades, 30), 30, 50)
    expected = torch.linalg.svdvals(matrix.double()).square().flip(0).numpy()
    found = eigenvalues_of(matrix.numpy())
    assert np.abs(found - expected).max() < 1e-14
    assert np.abs(found / expected - 1).max() < 1e-4


def power_law(size, exponent):
    """Ascending, with a mean of 1."""
    values = np.arange(size, 0, -1.0) ** -exponent
    return values / values.mean()


@needs_weightwatcher
def test_det_x_is_weightwatchers_wherever_its_product_does_not_underflow():
    with silence():
        from weightwatcher.RMT_Util import detX_constraint

        spectra = [power_law(n, p) for n in (2, 8, 100, 768, 2048) for p in (0, 0.01, 0.5, 1, 2)]
        spectra += [np.array([0, 0, 1.5, 2.5]), np.array([0.1, 1.4, 1.5])]
        for size in (8, 50, 400):
            values = eigenvalues_of(torch.randn(2 * size, size).numpy())
            spectra.append(values / values.mean())
        for values in spectra:
            assert watcher.det_x_count(values) == detX_constraint(values, rescale=False)


@needs_weightwatcher
def test_det_x_is_right_for_8192_eigenvalues():
    values = power_law(8192, 0.7)
    products = itertools.accumulate(map(Decimal, values[::-1]), operator.mul)
    expected = next(count for count, product in enumerate(products, 1) if product < 1)
    with silence():
        from weightwatcher.RMT_Util import detX_constraint

        assert abs(detX_constraint(values, rescale=False)[0] - expected) > 0.05 * expected
    # Only the eigenvalues are looked at, so the matrix need not have their size.
    assert watcher.watch(np.ones((8, 8), "float32"), values, False)["detX_num"] == expected


@needs_weightwatcher
def test_a_weightwatcher_that_lacks_a_patched_name_is_refused(monkeypatch):
    with silence():
        from weightwatcher import weightwatcher
    monkeypatch.delattr(weightwatcher, "detX_constraint")
    with pytest.raises(RuntimeError, match=r"has no detX_constraint.*install weightwatcher=="):
        analyze(nn.Linear(8, 8))


@needs_weightwatcher
def test_a_failed_count_of_traps_is_no_count(monkeypatch):
    with silence():
        from weightwatcher import WeightWatcher
    monkeypatch.setattr(WeightWatcher, "mp_fit", None)
    table = analyze(nn.Linear(20, 30))
    assert "shuffled matrix failed" in table.status.weight
    assert table.num_traps.isna().all()


@needs_weightwatcher
@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_a_progress_bar(monkeypatch, capsys, progress):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    analyze(zoo(), randomize=False, progress=progress)
    assert ("5/5" in capsys.readouterr().err) == progress


@needs_weightwatcher
def test_a_layer_that_fails_has_a_reason_and_no_values():
    weights = {
        "all zeros": torch.zeros(20, 20),
        "not finite": torch.full((20, 20), math.nan),
        "quantized": torch.randn(20, 20).to(torch.float8_e4m3fn),
        "on the meta device": torch.empty(20, 20, device="meta"),
        "fewer than 8 eigenvalues": torch.randn(20, 7),
        "fewer than 3 positive eigenvalues": torch.ones(20, 20),
        "WeightWatcher: its power-law fit failed": 1e-6 * torch.randn(20, 20),
    }
    table = analyze(weights)
    assert list(table.status) == list(weights)
    assert table.drop(columns=["status", "N", "M"]).isna().all(axis=None)


@needs_weightwatcher
def test_large_float16_weights_are_analyzed_in_more_bits():
    weight = (300 * torch.randn(40, 30)).half()
    table = analyze({"half": weight, "float": weight.float()}, randomize=False)
    assert table.status.half == "ok"
    assert table.loc["half"].equals(table.loc["float"])


def test_a_model_with_no_layers_is_explained():
    with pytest.raises(ValueError, match="no Linear, convolution or attention weight"):
        analyze(nn.Embedding(10, 10))


def test_shells_match_the_published_implementation():
    worked = dict(reference.WORKED["shells"])
    columns = shell_columns(np.array(worked.pop("retained_eigenvalues")))
    assert columns.pop("shells_reliable")
    assert columns == pytest.approx({key: worked[key] for key in columns}, rel=1e-7)


def test_empty_shells_are_merged_and_few_are_unreliable():
    two_clusters = shell_columns(np.array([100.0] * 15 + [1.0] * 15))
    assert two_clusters["adjacent_shell_rms"] == pytest.approx(math.log(100))
    for eigenvalues in (np.logspace(0, 2, 19), np.logspace(0, 0.49, 40), np.ones(40)):
        assert not shell_columns(eigenvalues)["shells_reliable"]
    assert not two_clusters["shells_reliable"]


UNDISTURBED = """
import logging, os, random, sys, warnings
import matplotlib, numpy as np, torch
import rgkernels.optim
assert not {"weightwatcher", "pandas", "scipy"} & set(sys.modules)

def state():
    root = logging.getLogger()
    return (
        root.level, root.handlers[:], root.manager.disable, logging.getLogger("matplotlib").level,
        warnings.filters[:], np.geterr(), np.random.get_state()[1].tolist(), random.getstate(),
        torch.get_rng_state().tolist(), dict(dict.items(matplotlib.rcParams)), os.listdir(),
    )

layers = {"fit": torch.randn(30, 20), "tiny": 1e-6 * torch.randn(9, 9), "small": torch.randn(8, 8)}
import pandas
before = state()
assert rgkernels.spectral.analyze(layers).status["fit"] == "ok"
changed = [(old, new) for old, new in zip(before, state()) if old != new]
assert not changed, changed
assert not sys.modules["matplotlib.pyplot"].get_fignums()
"""


@needs_weightwatcher
def test_the_process_is_left_as_it_was(tmp_path):
    done = subprocess.run([sys.executable, "-c", UNDISTURBED], cwd=tmp_path, capture_output=True)
    assert (done.stderr.decode(), done.stdout, done.returncode) == ("", b"", 0)


WITHOUT_WEIGHTWATCHER = """
import sys
sys.modules.update(dict.fromkeys(["weightwatcher", "pandas", "matplotlib", "huggingface_hub"]))
from rgkernels.cli import main
sys.exit(main("bench --method trace-log --shapes 16x16 --seconds 0.01".split()))
"""


@pytest.mark.slow
def test_the_package_and_its_benchmark_run_without_weightwatcher():
    done = subprocess.run([sys.executable, "-c", WITHOUT_WEIGHTWATCHER], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert b"one SVD a layer" in done.stdout

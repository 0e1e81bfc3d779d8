import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from rgkernels.spectral import analyze, watcher
from rgkernels.spectral.layers import layer_weights
from rgkernels.spectral.shells import shell_columns
from tests import trace_log_reference as reference
from tests.accuracy import trained_network
from tests.trace_log_reference import needs_weightwatcher

WATCHED = ["alpha", "detX_num", "num_pl_spikes", "ERG_gap"]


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


def test_modules_and_names_give_the_same_layers():
    model = zoo()
    assert list(layer_weights(model)) == list(layer_weights(dict(model.named_parameters()))) == ZOO


def test_a_name_that_merely_contains_emb_is_no_embeddings():
    tables = ["embed_tokens", "word_embeddings", "tok_emb", "emb", "embs", "emb1", "emb_in", "wte"]
    layers = ["ensemble", "member", "assembler", "membrane"]
    named = {f"model.{name}.weight": torch.ones(8, 8) for name in tables + layers}
    assert list(layer_weights(named)) == [f"model.{name}.weight" for name in layers]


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
    layer = copy.deepcopy(trained_network()[0][0])
    layer.weight.data[3, 5] = 4.0  # one large entry survives the shuffle, as a trap
    row = analyze(layer).loc["weight"]
    with watcher._contained():
        import weightwatcher

        own = weightwatcher.WeightWatcher(model=nn.Sequential(layer))
        own = own.analyze(ERG=True, randomize=True, savefig=False).iloc[0]
    columns = [*WATCHED, "num_traps"]
    assert row[columns].tolist() == pytest.approx(own[columns].tolist())
    assert row.num_traps > 0
    assert row.midpoint_rank == (max(own.num_pl_spikes, 3) + max(own.detX_num, 3)) // 2
    expected = reference.coordinate(layer.weight.detach(), row.midpoint_rank)
    assert row.midpoint_residual == pytest.approx(float(expected))


@needs_weightwatcher
def test_a_layer_that_fails_has_a_reason_and_no_values():
    weights = {
        "all zeros": torch.zeros(20, 20),
        "not finite": torch.full((20, 20), math.nan),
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

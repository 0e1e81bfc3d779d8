import csv
import io
import math

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from rgkernels.spectral import analyze, figures
from rgkernels.spectral.matrices import spectra
from tests.trace_log_reference import needs_weightwatcher, with_singular_values


@pytest.fixture
def weights():
    return {
        "wte.weight": torch.randn(30, 16),
        "h.0.attn.bias": torch.ones(1, 1, 16, 16),
        "h.0.fc.weight": torch.randn(48, 24).bfloat16(),
        "h.0.fc.bias": torch.randn(48),
        "h.0.proj.weight": torch.zeros(24, 48),
    }


@pytest.fixture
def file(weights, tmp_path):
    save_file(weights, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@needs_weightwatcher
def test_every_format_shows_the_same_analysis(command, weights, file):
    expected = analyze(weights, randomize=False).loc["h.0.fc.weight"].to_dict()
    torch.save({"model": weights, "epoch": 3}, pickled := file.with_suffix(".pt"))
    fitted, failed = command.json("spectrum --json", pickled)
    assert fitted == pytest.approx({"parameter": "h.0.fc.weight", **expected})
    assert (failed["status"], failed["alpha"], failed["detX_num"]) == ("all zeros", None, None)

    fitted, failed = csv.DictReader(io.StringIO(command("spectrum --csv", file)))
    assert fitted == {"parameter": "h.0.fc.weight", **{k: str(v) for k, v in expected.items()}}
    assert failed["midpoint_rank"] == ""

    text = command("spectrum", file)
    line = next(line.split() for line in text.splitlines() if "h.0.fc" in line)
    assert line[:3] == ["h.0.fc", "48x24", f"{expected['alpha']:.2f}"]
    assert "h.0.proj.weight has no values: all zeros" in text


@needs_weightwatcher
def test_a_pattern_picks_any_matrix(command, file):
    (row,) = command.json("spectrum --layers wte* --randomize --json", file)
    assert row["parameter"] == "wte.weight"
    assert row["num_traps"] >= 0


@needs_weightwatcher
def test_experts_have_rows_and_what_is_left_out_is_named(command, weights, file):
    weights |= {"h.0.experts": torch.randn(8, 48, 16), "h.0.q": torch.randn(2, 12, 16)}
    save_file(weights, file)
    rows = {row["parameter"]: row for row in command.json("spectrum --json", file)}
    assert "h.0.attn.bias, wte.weight" in command.stderr
    experts = [f"h.0.experts[{number}]" for number in range(8)]
    assert list(rows) == [*experts, "h.0.fc.weight", "h.0.proj.weight", "h.0.q"]
    assert {(rows[name]["N"], rows[name]["M"]) for name in experts} == {(48, 16)}
    assert "pass --batch-dims" in rows["h.0.q"]["status"]
    stack = command.json("spectrum --json --layers *.q --batch-dims 1", file)
    assert [row["parameter"] for row in stack] == ["h.0.q[0]", "h.0.q[1]"]


@needs_weightwatcher
def test_a_name_like_a_formula_stays_text_in_the_csv(command, file):
    save_file({"=1+1.weight": torch.randn(12, 10)}, file)
    (row,) = csv.DictReader(io.StringIO(command("spectrum --csv", file)))
    assert row["parameter"] == "'=1+1.weight"


@needs_weightwatcher
def test_the_figure_marks_both_boundaries_the_midpoint_and_the_fit(command, file):
    command("spectrum --figure", figure := file.with_suffix(".png"), file)
    assert figure.read_bytes().startswith(b"\x89PNG")
    quantiles = (torch.arange(400) + 0.5) / 400  # of a power law with alpha 3
    weight = with_singular_values(quantiles**-0.25, 400, 400)
    row, eigenvalues = spectrum = next(spectra([weight], False, 1e-6))
    (axes,) = figures.spectra_figure({"fc": spectrum}).axes
    *marks, fit = axes.lines
    counts = row["midpoint_rank"], row["num_pl_spikes"], row["detX_num"]
    expected = [math.log10(eigenvalues[count - 1]) for count in counts]
    assert [line.get_xdata()[0] for line in marks] == pytest.approx(expected)
    heights, edges, _ = axes.patches[0].get_data()
    line = 10 ** np.interp(
        (edges[2:8] + edges[3:9]) / 2, fit.get_xdata(), np.log10(fit.get_ydata())
    )
    assert line == pytest.approx(heights[2:8], rel=0.1)


@needs_weightwatcher
def test_several_checkpoints_give_each_layers_course(command, tmp_path):
    expected = {}
    for step in (100, 20):
        weights = {"a.weight": torch.randn(40, 30), "b.weight": torch.randn(20, 40) * (step > 20)}
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        save_file(weights, folder / "model.safetensors")
        expected[step] = analyze(weights, randomize=False).alpha.tolist()
    table = pd.read_csv(io.StringIO(command("spectrum --csv", tmp_path)), index_col="parameter")
    assert table.step.tolist() == [20, 20, 100, 100]
    np.testing.assert_allclose(table.alpha, expected[20] + expected[100])

    text = command("spectrum --figure", figure := tmp_path / "run.svg", tmp_path)
    assert ["b", "-", f"{expected[100][1]:.2f}"] in [line.split() for line in text.splitlines()]
    assert "b.weight has no values in some checkpoints: all zeros" in text
    assert "ERG gap" in figure.read_text()

    curves, _, traps, by_layer, *_ = figures.training_figure(table.assign(num_traps=0)).axes
    assert (
        curves.lines[0].get_xydata().tolist()
        == table.loc["a.weight", ["step", "alpha"]].values.tolist()
    )
    drawn = by_layer.images[0].get_array().filled(np.nan)
    np.testing.assert_allclose(drawn.T, [expected[20], expected[100]])
    assert traps.get_title() == "correlation traps"
    unnumbered = figures.training_figure(table.assign(step=None))
    assert unnumbered.axes[0].get_xlabel() == "checkpoint"


def test_mistakes_are_named_before_the_analysis(command, file):
    assert "must end in one of" in command.error("spectrum --figure out.doc", file)
    assert "no folder" in command.error("spectrum --figure nowhere/out.png", file)
    assert "matches no matrix" in command.error("spectrum --layers fc --csv", file)
    assert "missing.pt" in command.error("spectrum missing.pt")
    save_file({"bias": torch.ones(4)}, file)
    assert "no Linear, convolution or attention weight" in command.error("spectrum", file)


def test_the_benchmark_times_a_corrected_step_beside_the_svds(command):
    (result,) = command.json("bench --method trace-log --shapes 48x32 2x8")["results"]
    assert not result["failed"]
    assert list(result["baselines"]) == ["one SVD a layer"]

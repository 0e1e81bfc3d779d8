import csv
import io
import math

import pytest
import torch
from safetensors.torch import save_file

from rgkernels.spectral import analyze
from rgkernels.spectral.analysis import spectrum_of
from tests.trace_log_reference import needs_weightwatcher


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
def test_the_figure_marks_both_boundaries_and_the_midpoint(command, weights, file):
    from rgkernels.spectral.figure import spectra_figure

    command("spectrum --figure", figure := file.with_suffix(".png"), file)
    assert figure.read_bytes().startswith(b"\x89PNG")
    row, eigenvalues = spectrum = spectrum_of(weights["h.0.fc.weight"], randomize=False)
    (axes,) = spectra_figure({"fc": spectrum}).axes
    counts = row["midpoint_rank"], row["num_pl_spikes"], row["detX_num"]
    expected = [math.log10(eigenvalues[count - 1]) for count in counts]
    assert [line.get_xdata()[0] for line in axes.lines] == pytest.approx(expected)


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

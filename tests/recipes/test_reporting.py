import json
from pathlib import Path

import nbformat
import pytest
from matplotlib.image import imread
from nbclient import NotebookClient

from benchmarks.recipes import storage
from benchmarks.recipes.arms import METHODS
from benchmarks.recipes.campaign import run_all
from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.config import RecipeError
from benchmarks.recipes.data.images import DEBIAN_FASHION_MNIST
from benchmarks.recipes.reporting import report
from benchmarks.recipes.reporting.results import gain_slope, interval, load_results
from benchmarks.recipes.reporting.style import COLOURS
from benchmarks.recipes.reporting.table import markdown_table
from tests.recipes.small import ROOT, small_runs

FORMAT_1 = Path(__file__).with_name("format1.json")  # as written then: never regenerate it


def put(results, seed, history=(), settings=(), finished=True):
    """A copy of the stored record, with some things changed."""
    record = json.loads(FORMAT_1.read_text())
    record["history"].update(history)
    record["config"]["settings"].update(settings)
    record["config"]["seed"], record["finished"] = seed, finished
    (folder := results / "mnist-mlp3" / "adamw" / f"seed{seed}").mkdir(parents=True)
    storage.write_record(folder / "metrics.json", record)


def row(table, arm):
    header, *rows = [line.split("|")[1:-1] for line in table.splitlines() if line.startswith("|")]
    (cells,) = (cells for cells in rows if cells[0].strip() == arm)
    return {title.strip(): cell.strip() for title, cell in zip(header, cells, strict=True)}


def test_the_interval_is_students():
    assert interval([1.0, 2.0, 3.0]) == pytest.approx((2.0, 4.302653 / 3**0.5))


def test_the_slope_is_the_exponent_of_a_power_law():
    history = {"epochs": [0, 1, 2, 3, 4], "gain_median": [3 * t**0.5 for t in range(5)]}
    assert gain_slope({"history": history}) == pytest.approx(0.5)


def test_the_table_reads_the_test_set_where_validation_chose(results):
    for seed in (1, 2, 3):
        put(results, seed, {"test_acc": [99, 80 + seed]})
    put(results, 4, {"test_acc": [0, 0]}, finished=False)
    table = markdown_table(load_results("mnist-mlp3"))
    assert row(table, "adamw")["Test % there"] == "82.00 ± 2.48"
    assert "on fashion-mnist (55,000 / 5,000 / 10,000 images)" in table
    assert "left out: adamw/seed4" in table
    assert "Published by others for the full recipe on mnist, test %: adamw 98.5" in table


def test_a_diverged_run_is_named(results):
    put(results, 1, {"val_loss": [2.3, float("nan")]})
    assert "Diverged: adamw/seed1" in markdown_table(load_results("mnist-mlp3"))


def test_runs_with_different_settings_are_not_pooled(results):
    put(results, 1)
    put(results, 2, settings={"dataset": "mnist"})
    with pytest.raises(RecipeError, match="dataset: fashion-mnist -> mnist"):
        load_results("mnist-mlp3")


def test_each_method_has_its_own_colour():
    assert len({COLOURS[method] for method in METHODS}) == len(METHODS)
    assert all(arm in COLOURS for recipe in RECIPES.values() for arm in recipe.arms)


def test_a_record_of_format_1_gives_a_table_and_untrimmed_figures(results, tmp_path):
    put(results, 1)
    curves, rates = report("mnist-mlp3", tmp_path / "out", scale=0.5)
    assert imread(curves).shape[1] == imread(rates).shape[1] == 7.0 * 0.5 * 160
    assert b"/FontFile2" in curves.with_suffix(".pdf").read_bytes()  # TrueType, not Type 3
    assert row((tmp_path / "out" / "table.md").read_text(), "adamw")["Last test %"] == "83.76"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "overrides", "figure"),
    [
        ("cifar-resnet", {"model": "cnn2", "schedule": "constant", "log_gain": True}, "gain"),
        ("nanochat", {"model": "d1", "spectra": True, "eval_every": 6}, "spectra"),
    ],
)
def test_a_report_draws_what_the_run_measured(machine, recipe, overrides, figure):
    run_all(small_runs(recipe, ["Muon"], **overrides), machine)
    assert [path.stem for path in report(recipe)] == ["curves", "rates", figure]


@pytest.mark.slow
def test_a_federated_report_has_the_bytes_really_sent(machine):
    runs = small_runs("federated", ["SignMuon", "Muon"], clients=2, spectra=True, eval_every=6)
    run_all(runs, machine)
    results = load_results("federated")
    history, table = results.first["history"], markdown_table(results)
    assert history["bytes_sent"] == history["bytes_received"]
    # 221,760 entries of one bit, and 2,146 of 32.
    assert float(row(table, "SignMuon")["Times below float32"]) == pytest.approx(24.7, abs=0.2)
    assert float(row(table, "Muon")["Times below float32"]) == pytest.approx(1, abs=0.05)


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN_FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist")
def test_the_notebook_runs_the_paired_experiment(monkeypatch, tmp_path):
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    folder = ROOT / "benchmarks" / "recipes"
    notebook = nbformat.read(folder / "trace_log.ipynb", as_version=4)
    notebook.cells[1].source += "\nOVERRIDES |= dict(epochs=2, train_size=3200, eval_size=500)"
    NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) == 4

    (control,), (wrapped,) = load_results("mnist-trace-log").arms.values()
    assert control["spectra"][:3] == wrapped["spectra"][:3]
    ranks = {(row["step"], row["parameter"]): row["midpoint_rank"] for row in wrapped["spectra"]}
    assert len(wrapped["corrections"]) == 2 * 3
    for step in wrapped["corrections"]:  # one in each epoch, at the rank of the analysis before it
        assert step["retained_rank"] == ranks[step["global_step"] - 25, step["parameter"]]

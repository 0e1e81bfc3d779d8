import pytest

from benchmarks.recipes import storage
from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.cli import main
from benchmarks.recipes.data import Source
from tests.recipes.small import ROOT


@pytest.fixture
def started(monkeypatch):
    """What a command line would run."""
    calls = []
    monkeypatch.setattr("benchmarks.recipes.cli.run_all", lambda *args: calls.append(args))
    return lambda *argv: main(["run", *argv]) or calls.pop()


@pytest.mark.parametrize(
    ("recipe", "count"), list(zip(RECIPES, [9, 2, 9, 9, 3, 24, 40], strict=True))
)
def test_without_options_every_arm_and_seed_runs_as_declared(started, recipe, count):
    runs, machine = started(recipe)
    assert len({(run.arm, run.seed) for run in runs}) == count
    assert runs == RECIPES[recipe].runs()
    assert machine.source == Source()


def test_a_text_folder_is_recorded_by_name_and_not_by_path(machine, results):
    options = "--arm SignMuon --seeds 5 --steps 1 --vocabulary 300 --context 8 --no-spectra"
    main(["run", "nanogpt", "--dataset", f"{machine.source.text_folder}/", *options.split()])
    record = storage.read(results / "nanogpt" / "SignMuon" / "seed5" / "metrics.json")
    assert record["config"]["settings"]["dataset"] == "folder:texts"
    assert record["config"]["optimization"]["optimizer"] == "SignMuon"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run mnist-mlp3 --arm lion", "no arm 'lion'. It has: Muon"),
        ("run mnist-mlp3 --steps 5", "--steps does not apply"),
        ("run nanogpt --epochs 5", "--epochs does not apply"),
        ("run cifar-resnet --log-gain", "needs --constant-lr"),
        ("run cifar-resnet --model vit", "resnet18, resnet9, cnn2"),
        ("run cifar-resnet --micro-batch 1", "Batch norm"),
        ("run nanochat --model big", "a depth"),
        ("run nanochat --dataset no/such/folder", "a folder of text files"),
        ("run mnist-mlp3 --dataset imagenet", "one of mnist"),
        ("run mnist-mlp3 --device abacus", "--device abacus"),
        ("report federated", "no finished run"),
    ],
)
def test_a_mistake_gets_a_message_and_writes_nothing(results, command, message):
    with pytest.raises(SystemExit, match=message):
        main(command.split())
    assert not results.exists()


def test_the_package_never_imports_the_recipes():
    sources = list((ROOT / "python_api").rglob("*.py"))
    assert sources
    assert not [path for path in sources if "benchmarks.recipes" in path.read_text("utf-8")]

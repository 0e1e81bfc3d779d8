"""The `run` and `report` commands."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from benchmarks.recipes.campaign import Machine, run_all
from benchmarks.recipes.catalog import RECIPES
from benchmarks.recipes.config import RecipeError, Settings
from benchmarks.recipes.data import Source

# Published data sets come before a folder of the same name, which `./name` selects.
CORPUS_NAMES = {recipe.defaults.dataset for recipe in RECIPES.values()}


def main(argv: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(argv)
    try:
        arguments.command(arguments)
    except (RecipeError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from the last checkpoint.", file=sys.stderr)
        sys.exit(130)


def _run(arguments: argparse.Namespace) -> None:
    recipe = RECIPES[arguments.recipe]
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Settings)}
    overrides = {key: value for key, value in given.items() if value is not None}
    if arguments.vocabulary:
        overrides["tokenizer"] = None
    folder, name = None, arguments.dataset
    if recipe.defaults.context and name and name not in CORPUS_NAMES and Path(name).is_dir():
        folder = Path(name).resolve()
        overrides["dataset"] = f"folder:{folder.name}"
    source = Source(arguments.data_dir, arguments.download, folder)
    arms, seeds = (list(dict.fromkeys(each)) for each in (arguments.arm, arguments.seeds))
    run_all(
        recipe.runs(arms, seeds, **overrides),
        Machine(arguments.device, source, arguments.save_every),
    )


def _report(arguments: argparse.Namespace) -> None:
    from benchmarks.recipes.reporting import report

    report(arguments.recipe, arguments.out, arguments.scale)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**32:
        raise argparse.ArgumentTypeError(f"must be from 0 to 2^32 - 1, not {text}")
    return int(text)


def scale(text: str) -> float:
    if not 0.5 <= float(text) <= 4:
        raise argparse.ArgumentTypeError(f"must be from 0.5 to 4, not {text}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.recipes",
        description="Train the reference recipes and report on them.",
        epilog="Results go under $RGKERNELS_RESULTS, by default ./results.",
    )
    commands = parser.add_subparsers(required=True, metavar="{run,report}")
    run = commands.add_parser("run", help="train, resuming whatever was interrupted")
    run.set_defaults(command=_run)
    run.add_argument("recipe", choices=RECIPES)
    several = {"nargs": "+", "action": "extend", "default": []}
    run.add_argument("--arm", **several, help="arms or optimizers (default: the recipe's arms)")  # type: ignore[arg-type]
    run.add_argument("--seeds", **several, type=seed, help="default: the recipe's seeds")  # type: ignore[arg-type]
    _add_settings(run)

    add = run.add_argument_group("this machine (these may change at a resume)").add_argument
    add("--device", default=Machine().device, help="default: %(default)s")
    add("--data-dir", type=Path, default=Source.directory, help="default: %(default)s")
    add("--download", action="store_true", help="fetch a data set that is not there")
    add(
        "--save-every",
        type=count,
        default=Machine.save_every,
        metavar="N",
        help="updates between checkpoints, beside those at evaluations (default: %(default)s)",
    )

    report = commands.add_parser("report", help="print the table and draw the figures")
    report.set_defaults(command=_report)
    report.add_argument("recipe", choices=RECIPES)
    report.add_argument("--out", type=Path, help="default: report/ among the recipe's results")
    report.add_argument("--scale", type=scale, default=1.0, help="enlarges figures and their text")
    return parser


def _add_settings(run: argparse.ArgumentParser) -> None:
    add = run.add_argument_group("settings (a resume must repeat them)").add_argument
    add("--dataset", help="mnist, fashion-mnist or cifar10; fineweb-edu, climbmix or a folder")
    add("--model", help="cifar-resnet: resnet18, resnet9 or cnn2; nanochat: d12, d4 or any depth")
    add("--shards", choices=("equal", "dirichlet"), help="how the clients' data is divided")
    for option, meaning in {
        "--epochs": "the length of a centralized image recipe",
        "--steps": "the length of the others, in updates or rounds",
        "--eval-every": "updates between their evaluations",
        "--eval-size": "images or rows of each split that are evaluated",
        "--train-size": "train on this many images only",
        "--train-tokens": "train on this many tokens only",
        "--batch": "images or rows in an update",
        "--micro-batch": "how many of them go through the model at once",
        "--context": "tokens in a row",
        "--vocabulary": "train a BPE of this size on the data, in place of the recipe's tokenizer",
        "--clients": "the number of federated processes",
    }.items():
        add(option, type=count, metavar="N", help=meaning)
    for option, key, value, meaning in (
        ("--constant-lr", "schedule", "constant", "hold every rate at its peak"),
        ("--log-gain", "log_gain", True, "record how far the matrices move; needs --constant-lr"),
        ("--bfloat16", "bfloat16", True, "run the model under bfloat16 autocast"),
        ("--no-spectra", "spectra", False, "skip the WeightWatcher analysis"),
    ):
        add(option, dest=key, action="store_const", const=value, help=meaning)

"""The `rgkernels` command.

Each subcommand is a module with `add_arguments(parser)` and `run(args)`; its docstring is its help.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from rgkernels import __version__
from rgkernels.cli import bench, info, scaling, spectrum, tune

COMMANDS = {"bench": bench, "info": info, "scaling": scaling, "spectrum": spectrum, "tune": tune}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = _Parser(prog="rgkernels", description="Muon-family optimizers on fused kernels.")
    parser.add_argument("--version", action="version", version=f"rgkernels {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=module.__doc__))
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    try:
        COMMANDS[args.command].run(args)
    except (ValueError, OSError, RuntimeError, MemoryError) as error:
        reason = " ".join(str(error).split()) or type(error).__name__
        print(f"rgkernels {args.command}: error: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

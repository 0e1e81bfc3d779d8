import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = {"RGKERNELS_BUILD_CUDA": "0", "RGKERNELS_REQUIRE_BUILD": "0"}


@pytest.fixture
def checkout(tmp_path):
    """A copy of the working tree with nothing built in it."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).splitlines():
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "checkout" / name, follow_symlinks=False)
    return tmp_path / "checkout"


# Stands in for a compiler, so that a test of the build need not wait for the kernels.
EMPTY_OUTPUT = 'while [ $# -gt 1 ]; do [ "$1" = -o ] && : > "$2"; shift; done'


def script(path, *lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["#!/bin/sh", *lines, ""]))
    path.chmod(0o755)
    return str(path)


def git(checkout, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    subprocess.run(command, cwd=checkout, check=True)


@pytest.fixture
def repository(checkout):
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        git(checkout, *arguments)
    return checkout


def build_ext(checkout, *options, python=(sys.executable, "setup.py"), **variables):
    """Builds the CPU module alone, and goes on if that fails, unless `variables` say otherwise."""
    env = os.environ | BUILD | variables
    command = [*python, "build_ext", *options]
    return subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)

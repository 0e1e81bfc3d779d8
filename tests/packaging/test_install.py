"""Installs as users make them. Each goes to an empty folder, and borrows only its dependencies."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
BUILD = {"RGKERNELS_BUILD_CUDA": "0", "RGKERNELS_REQUIRE_BUILD": "0"}


def install(source, folder, **env):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-cache-dir"]
    subprocess.run([*command, "--target", folder, source], env=os.environ | BUILD | env, check=True)
    installed = {path.name.split("-")[0] for path in folder.iterdir()}
    assert installed == {"rgkernels", "bin"}


def bench(folder):
    """The installed command's report, and what it printed besides."""
    command = [folder / "bin" / "rgkernels", "bench", "mlp3", "--json", "--seconds", "1"]
    env = os.environ | {"PYTHONPATH": str(folder)}
    result = subprocess.run(
        [*command, "--peers", "torch"], cwd=folder.parent, env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


def test_a_wheel_built_from_the_sdist_runs_the_kernels_from_any_folder(checkout, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build"], cwd=checkout, env=os.environ | BUILD, check=True
    )
    (wheel,) = checkout.glob("dist/*.whl")
    install(wheel, tmp_path / "site")
    report, messages = bench(tmp_path / "site")
    assert report["hardware"]["backend"] == "cpu"
    assert "fallback" not in messages


def test_a_git_url_with_no_compiler_installs_and_says_once_that_it_falls_back(checkout, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], cwd=checkout, check=True)
    install(f"git+{checkout.as_uri()}", tmp_path / "site", CXX="no-such-compiler")
    report, messages = bench(tmp_path / "site")
    assert report["hardware"]["backend"] == "torch"
    assert messages.count("install a C++17 compiler") == 1

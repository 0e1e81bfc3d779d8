"""Installs as users make them. Each goes to an empty folder, and borrows only its dependencies."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.packaging.conftest import BUILD, EMPTY_OUTPUT, git, script
from tests.test_docs import python_blocks

pytestmark = pytest.mark.slow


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

    # The README's example is run from the checkout, whose sources must not hide the install.
    example = python_blocks(checkout / "README.md")[0]
    check = "import rgkernels; print(rgkernels.__file__, rgkernels.backend_for(torch.empty(0)))"
    printed = subprocess.check_output(
        [sys.executable, "-c", example + check],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        text=True,
    )
    assert printed.splitlines()[-1] == f"{tmp_path / 'site' / 'rgkernels' / '__init__.py'} cpu"


def test_a_git_url_with_no_compiler_installs_and_says_once_why_it_falls_back(repository, tmp_path):
    install(f"git+{repository.as_uri()}", tmp_path / "site", CXX="no-such-compiler")
    report, messages = bench(tmp_path / "site")
    assert report["hardware"]["backend"] == "torch"
    assert messages.count("no-such-compiler was not found; install a C++17 compiler") == 1


@pytest.mark.parametrize(
    "copy",
    [
        ["clone", "-q", "-c", "core.symlinks=false", "-c", "core.autocrlf=true", ".", "../source"],
        ["archive", "--prefix=rgkernels/", "HEAD", "-o", "../source.zip"],
    ],
    ids=["a clone as on Windows", "a zip"],
)
def test_a_copy_without_symbolic_links_gives_a_whole_wheel(repository, tmp_path, copy):
    git(repository, *copy)
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation"]
    env = os.environ | BUILD | {"CXX": script(tmp_path / "c++", EMPTY_OUTPUT)}
    source = tmp_path / copy[-1].removeprefix("../")
    subprocess.run([*command, "--no-cache-dir", "-w", tmp_path, source], env=env, check=True)

    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = repository / "python_api"
    written = {str(path.relative_to(sources)) for path in sources.rglob("*") if path.is_file()}
    assert "rgkernels/optim/__init__.py" in written
    assert packed == written | {f"rgkernels/_cpu{sysconfig.get_config_var('EXT_SUFFIX')}"}

import subprocess
import sys

import pytest
import torch

import rgkernels
from rgkernels.backends import cpu, fallback


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_the_compiled_kernels_are_the_default_and_a_block_overrides_the_environment(monkeypatch):
    x = torch.eye(2)
    monkeypatch.delenv("RGKERNELS_BACKEND", raising=False)
    assert rgkernels.backend_for(x) == "cpu"
    monkeypatch.setenv("RGKERNELS_BACKEND", "torch")
    with rgkernels.use_backend("cpu"):
        assert rgkernels.backend_for(x) == "cpu"
    assert rgkernels.backend_for(x) == "torch"


@pytest.mark.parametrize(("name", "other"), [("cpu", fallback), ("torch", cpu)])
def test_only_the_forced_back_end_runs(monkeypatch, name, other):
    monkeypatch.delattr(other, "polar")
    with rgkernels.use_backend(name):
        assert rgkernels.polar(torch.eye(8)).diagonal().all()


def test_a_request_that_cannot_be_met_raises(monkeypatch):
    with rgkernels.use_backend("cpu"), pytest.raises(RuntimeError, match="tensors are on meta"):
        rgkernels.polar(torch.eye(2, device="meta"))
    with pytest.raises(ValueError, match="not 'gpu'"), rgkernels.use_backend("gpu"):
        pass
    monkeypatch.setenv("RGKERNELS_BACKEND", "cuda")
    with pytest.raises(RuntimeError, match="'cuda' back end was requested"):
        rgkernels.polar(torch.eye(2))
    monkeypatch.setenv("RGKERNELS_BACKEND", "fast")
    with pytest.raises(ValueError, match="RGKERNELS_BACKEND takes"):
        rgkernels.polar(torch.eye(2))


def test_without_the_extension_the_fallback_runs_and_says_why_once():
    result = run_python(
        "import sys, warnings, torch, rgkernels\n"
        "sys.modules['rgkernels._cpu'] = None\n"
        "warnings.simplefilter('always')\n"
        "print([rgkernels.backend_for(rgkernels.polar(torch.eye(8))) for _ in range(2)])"
    )
    assert result.stdout.strip() == "['torch', 'torch']"
    assert result.stderr.count("RuntimeWarning") == 1
    assert "C++17 compiler" in result.stderr


def test_importing_the_optimizers_loads_nothing_heavy():
    result = run_python(
        "import sys, torch; before = set(sys.modules)\n"
        "import rgkernels.optim\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    assert set(result.stdout.split()) - sys.stdlib_module_names == {"rgkernels"}


@pytest.mark.filterwarnings("error:Dynamo")
def test_torch_compile_leaves_the_functions_alone():
    def every_function(x):
        signs = rgkernels.unpack_signs(rgkernels.pack_signs(rgkernels.polar(x + 1)))
        estimator = rgkernels.ef21_update(x * 2, signs)
        return rgkernels.trace_log_normal(estimator + x, 5)[0] * 2

    x = torch.randn(20, 30)
    assert torch.equal(torch.compile(every_function, backend="aot_eager")(x), every_function(x))


def test_a_device_with_no_kernels_and_no_autocast_takes_the_fallback():
    with rgkernels.use_backend("torch"):
        assert rgkernels.polar(torch.empty(80, 90, device="meta")).shape == (80, 90)

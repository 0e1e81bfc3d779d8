import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses GCC")]
SANITIZE = "-fsanitize=address,undefined -fno-sanitize-recover=all"


def test_the_kernels_are_clean_under_address_and_undefined_behaviour_sanitizers(checkout):
    env = os.environ | {
        "CXXFLAGS": f"-O1 {SANITIZE}",
        "LDFLAGS": SANITIZE,
        "RGKERNELS_REQUIRE_BUILD": "1",
        "RGKERNELS_BUILD_CUDA": "0",
        "PYTHONPATH": str(checkout / "python_api"),
    }
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    subprocess.run(build, cwd=checkout, env=env, check=True)

    libraries = ("libasan.so", "libstdc++.so")  # the second lets the first see exceptions
    env["LD_PRELOAD"] = " ".join(
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in libraries
    )
    env["ASAN_OPTIONS"] = "detect_leaks=0"  # Python and torch never free everything
    # The fallback has no code of ours to check, and subprocesses only take time.
    selected = "not torch and not dispatch and not forked"
    tests = [sys.executable, "-m", "pytest", "-qsx", "tests/ops", "-k", selected]
    subprocess.run(tests, cwd=checkout, env=env, check=True)

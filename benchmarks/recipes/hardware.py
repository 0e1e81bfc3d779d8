"""The stamp of what a run ran on. It names no host, user or path."""

import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

import rgkernels


def stamp(device: torch.device) -> dict[str, Any]:
    on_gpu = device.type == "cuda"
    driver = ("nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader")
    return {
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.machine(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if on_gpu else None,
        "driver": _output(*driver) if on_gpu else None,
        "cuda": torch.version.cuda if on_gpu else None,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "rgkernels": rgkernels.__version__,
        "backend": rgkernels.backend_for(torch.empty(0, device=device)),
        "commit": _output("git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"),
    }


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.strip()

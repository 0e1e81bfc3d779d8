"""How a spectrum's energy is spread over shells of equal width in log lambda."""

import math
from typing import Any

import numpy as np

_MOST_SHELLS = 5
_RELIABLE_EIGENVALUES, _RELIABLE_SHELLS, _RELIABLE_DECADES = 20, 3, 0.5


def shell_columns(eigenvalues: np.ndarray) -> dict[str, Any]:
    """The shell statistics of positive `eigenvalues`. Equal eigenvalues have none."""
    logs = np.log(eigenvalues)
    width = logs.max() - logs.min()
    if not width > 1e-12:
        return {"shells_reliable": False}
    for shells in range(_MOST_SHELLS, 1, -1):  # two are never empty
        energies, edges = np.histogram(logs, shells, weights=eigenvalues)
        if energies.all():
            break
    log_energies, log_centres = np.log(energies), (edges[:-1] + edges[1:]) / 2
    return {
        "beta_E": float(np.polyfit(log_centres - log_centres.mean(), log_energies, 1)[0]),
        "shell_energy_rms": float(log_energies.std()),
        "adjacent_shell_rms": float(np.sqrt(np.mean(np.diff(log_energies) ** 2))),
        "shells_reliable": bool(
            len(eigenvalues) >= _RELIABLE_EIGENVALUES
            and shells >= _RELIABLE_SHELLS
            and width >= _RELIABLE_DECADES * math.log(10)
        ),
    }

"""Draw the README's chart from the benchmark's results.

rgkernels bench --compile --seconds 200 --json > benchmarks/results/cpu.json
python -m benchmarks.chart
"""

import json
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]


def main() -> None:
    results = json.loads((ROOT / "benchmarks/results/cpu.json").read_text())["results"]
    figure = Figure((7, 2.8), layout="constrained")
    axes = figure.subplots()
    baselines = {
        "over torch.optim.Muon": ([r["peers"]["torch"]["ratio"] for r in results], "#b0b0b0"),
        "over the fastest peer": ([r["speed_up"] for r in results], "#0072b2"),
    }
    for side, (label, (ratios, colour)) in zip((-0.2, 0.2), baselines.items(), strict=True):
        places = [place + side for place in range(len(results))]
        bars = axes.bar(places, ratios, 0.4, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1fx", fontsize=9)
    axes.set_xticks(range(len(results)), [result["workload"] for result in results])
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set_ylabel("speed-up of step()")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(ROOT / "docs/figures/speed-up.png", dpi=130)


if __name__ == "__main__":
    main()

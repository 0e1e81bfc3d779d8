"""From a recipe's records to its table and figures."""

from pathlib import Path

from benchmarks.recipes.reporting.figures import draw_figures
from benchmarks.recipes.reporting.results import load_results
from benchmarks.recipes.reporting.table import markdown_table
from benchmarks.recipes.storage import results_folder


def report(recipe: str, out: Path | None = None, scale: float = 1.0) -> list[Path]:
    """Print the table, and write it and the figures into `out`. Returns the PNG files."""
    results = load_results(recipe)
    out = out or results_folder() / recipe / "report"
    out.mkdir(parents=True, exist_ok=True)
    table = markdown_table(results)
    (out / "table.md").write_text(table, encoding="utf-8")
    pictures = draw_figures(results, out, scale)
    print(f"{table}\nWritten to {out}: table.md, {', '.join(path.stem for path in pictures)}.")
    return pictures

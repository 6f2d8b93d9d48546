"""`metrics.jsonl` and its plot."""

import json
from pathlib import Path
from typing import Any

from vlm.files import publishing, write_text

Row = dict[str, Any]


def read_rows(path: Path, until_step: int | None = None) -> list[Row]:
    """A last line that a crash cut short is left out."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    rows = map(json.loads, lines)
    return [row for row in rows if until_step is None or row["step"] <= until_step]


def forget_after(path: Path, step: int) -> None:
    """Steps after the checkpoint will be trained again, and must not be listed twice."""
    write_text(path, "".join(json.dumps(row) + "\n" for row in read_rows(path, step)))


def append_row(path: Path, row: Row) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(row) + "\n")


def plot_losses(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for key, label, marker in (("loss", "training", ""), ("valid_loss", "validation", "o")):
        if points := [(row["step"], row[key]) for row in rows if key in row]:
            axes.plot(*zip(*points, strict=True), marker=marker if len(points) > 1 else "o", linewidth=1, label=label)
    axes.set(xlabel="step", ylabel="loss (nats a target)")
    axes.grid(alpha=0.3)
    axes.legend()
    with publishing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=120)

"""`metrics.jsonl` and its plot."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlm.files import publishing, write_text

Row = dict[str, Any]


def read_rows(path: Path, until_step: int | None = None) -> list[Row]:
    """Leaves out what a crash leaves behind: a last line cut short, or zeros in the place of a line."""
    rows = []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with suppress(ValueError):
            rows.append(json.loads(line.strip(b"\0")))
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

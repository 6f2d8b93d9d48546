"""Time and memory of indexing a JSON array the size of LLaVA's mix, and of `vlm check`, each at two sizes.

    python benchmarks/data.py [--index-rows 665000] [--check-rows 100000]

Each measurement runs in a new process. Memory is its peak, less that of the same work on ten rows.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image

WORDS = ["the", "a", "red", "small", "dog", "street", "table", "stands", "beside", "window", "café", '"sign"', "[0.4]"]
IDLE_ROWS = 10
QUESTIONS_PER_IMAGE = 10


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_rows(path: Path, count: int, rounds: int) -> Path:
    """Rows in LLaVA's format. Five rounds make about 1.5 kB, as in its mix."""
    chance = random.Random(0)
    sentences = [" ".join(chance.choices(WORDS, k=chance.randint(4, 36))) for _ in range(1000)]
    with path.open("w", encoding="utf-8") as file:
        for row in range(count):
            texts = chance.choices(sentences, k=2 * rounds)
            texts[0] = f"<image>\n{texts[0]}"
            turns = [{"from": ("human", "gpt")[turn % 2], "value": text} for turn, text in enumerate(texts)]
            fields = {"id": row if row % 2 else str(row), "image": f"{row // QUESTIONS_PER_IMAGE}.png"}
            file.write(",\n" if row else "[")
            file.write(json.dumps({**fields, "conversations": turns}, ensure_ascii=False))
        file.write("]")
    return path


def indexing(path: Path) -> Callable[[], object]:
    from vlm.data.rows import open_file

    return lambda: open_file(path)[-1]


def checking(path: Path) -> Callable[[], object]:
    from vlm.check import check_data
    from vlm.checkpoint.blueprint import sketch_model
    from vlm.config.recipe import Recipe

    model = {"vision": "vit-tiny", "language": "llama-tiny"}
    recipe = Recipe.parse({"model": model, "data": {"train": str(path), "valid_fraction": 0.05}}, "the benchmark")
    sketch_model(recipe.model)  # keeps imports out of the time
    return lambda: json.dumps(check_data(recipe).to_json())


def measure(prepare: Callable[[Path], Callable[[], object]], path: Path) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, prepare, path).result()


def _measure(prepare: Callable[[Path], Callable[[], object]], path: Path) -> Cost:
    work = prepare(path)
    began, cpu = time.perf_counter(), sum(os.times()[:4])
    work()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - began, sum(os.times()[:4]) - cpu, peak)


def compare(titles: list[str], prepare: Callable, folder: Path, rows: int, rounds: int) -> None:
    """Measures once for each title, on the same files: all but the first find the cache filled."""
    paths = {count: write_rows(folder / f"{count}.json", count, rounds) for count in (IDLE_ROWS, rows // 10, rows)}
    idle = measure(prepare, paths.pop(IDLE_ROWS))
    for title in titles:
        for count, path in paths.items():
            cost = measure(prepare, path)
            extra = cost.peak_bytes - idle.peak_bytes
            print(
                f"{title:<24}{count:>9,} rows {path.stat().st_size / 1e6:>6,.0f} MB {cost.seconds:>7.2f} s "
                f"{cost.cpu_seconds:>7.2f} CPU s {extra / 2**20:>6.1f} MiB {extra / count:>5.0f} B a row",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--index-rows", type=int, default=665_000, help="0 leaves indexing out")
    parser.add_argument("--check-rows", type=int, default=100_000, help="0 leaves the check out")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["VLM_CACHE"] = str(folder / "cache")
        if arguments.index_rows:
            compare(["index", "reopen"], indexing, folder, arguments.index_rows, rounds=5)
        if rows := arguments.check_rows:
            compare(["check, images missing"], checking, folder, rows, rounds=1)
            for image in range(rows // QUESTIONS_PER_IMAGE + 1):
                Image.new("RGB", (32, 32), image).save(folder / f"{image}.png")
            compare(["check", "check again"], checking, folder, rows, rounds=1)


if __name__ == "__main__":
    main()

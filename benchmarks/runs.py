"""Two checks that go through the `vlm train` command itself.

python -m benchmarks.runs jpeg
    vlm-1b from JPEG files on disk, to compare with its row in results.json. Needs a GPU.
python -m benchmarks.runs quality TEXT [key=value ...] [--seeds 4] [--settings NAME ...] [--base TEXT] [--together]
    The same 300 steps on a text file in each precision and state. With --base they train LoRA adapters on a model
    that has first learnt that other text. Exits with 1 if a final loss is off by 1%, on average over the seeds.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.photos import write_photo
from benchmarks.product import recipe_for
from benchmarks.workloads import WORKLOADS
from vlm.recipe.schema import Recipe
from vlm.train.metrics import Row, read_rows

JPEG_STEPS, JPEG_WARM_UP_STEPS = 10, 3
TEMPLATE_TOKENS = 6  # about what the byte tokenizer's chat template adds to a row
QUALITY_STEPS = 300
QUALITY_DECODER = {"width": 1024, "layers": 10, "heads": 16, "kv_heads": 4, "mlp_width": 2816}
QUALITY_SETTINGS = [
    "bf16/fp32",
    "bf16/bf16",
    "fp8/fp32",
    "fp8/bf16",
    "fp16/fp32",
]  # precision/state; the first is the norm
FINAL_STEPS, QUALITY_TOLERANCE = 20, 0.01


@contextmanager
def training(recipe: Recipe, folder: Path, *overrides: str) -> Iterator[subprocess.Popen[bytes]]:
    """A run in the background. It is killed at the end, since nobody needs its model."""
    folder.mkdir(exist_ok=True)
    recipe.replace(output=str(folder / "run")).save(folder / "recipe.yaml")
    with subprocess.Popen([sys.executable, "-m", "vlm", "train", str(folder / "recipe.yaml"), *overrides]) as process:
        try:
            yield process
        finally:
            process.kill()


def jpeg_recipe(folder: Path) -> Recipe:
    """Writes one epoch of vlm-1b's samples, each with a photo of its own."""
    workload, random = WORKLOADS["vlm-1b"], np.random.default_rng(0)
    lengths = np.tile(workload.lengths(), JPEG_STEPS + 3)  # more, so that decoding goes on until the end
    rows = []
    for index, length in enumerate(lengths):
        sizes = max(1, length // 2 - TEMPLATE_TOKENS), length // 2
        question, answer = (bytes(random.integers(97, 123, size, dtype=np.uint8)).decode() for size in sizes)
        rows.append({"image": f"{index}.jpg", "question": question, "answer": answer})
    with ThreadPoolExecutor() as pool:
        list(pool.map(write_photo, (folder / row["image"] for row in rows), range(len(rows))))
    (folder / "train.json").write_text(json.dumps(rows))

    recipe = recipe_for(workload, "bf16")
    data = recipe.data.replace(train=str(folder / "train.json"), max_length=2176)
    return recipe.replace(data=data, train=recipe.train.replace(steps=None))


def follow(process: subprocess.Popen[bytes], folder: Path, steps: int, patience: float = 0.01) -> list[Row]:
    """The first rows of a run's metrics, each with the time at which it was seen."""
    rows: list[Row] = []
    while len(rows) < steps:
        has_ended = process.poll() is not None
        rows += [row | {"seen": time.perf_counter()} for row in read_rows(folder / "run/metrics.jsonl")[len(rows) :]]
        if has_ended and len(rows) < steps:
            raise SystemExit(f"The run ended after {len(rows)} of {steps} steps.")
        time.sleep(patience)
    return rows[:steps]


def jpeg(folder: Path) -> None:
    """Times by the wall clock, so that all the waiting between steps counts."""
    with training(jpeg_recipe(folder), folder) as process:
        start, *timed = follow(process, folder, JPEG_STEPS)[JPEG_WARM_UP_STEPS - 1 :]
    tokens, seconds = sum(row["tokens"] for row in timed), timed[-1]["seen"] - start["seen"]
    print(f"vlm-1b from JPEG files: {tokens / seconds:,.0f} tokens/s; by step", [row["seconds"] for row in timed])


def quality_recipe(text: Path, setting: str, seed: int, base: Path | None = None) -> Recipe:
    """Those of one seed differ in precision alone: they start from the same weights and see the same samples."""
    precision, state = setting.split("/")
    train = {"steps": QUALITY_STEPS, "batch_size": 16, "lr": 3e-4, "warmup_steps": 30, "seed": seed}
    train |= {"precision": precision, "optimizer_state": state} | ({"lora": {"rank": 16}, "lr": 1e-3} if base else {})
    model = {"pretrained": str(base)} if base else {"language": QUALITY_DECODER}
    return Recipe(model=model, data={"train": str(text.resolve()), "max_length": 512}, train=train)


def final_losses(folder: Path, recipes: dict[str, Recipe], overrides: list[str]) -> dict[str, float]:
    with TemporaryDirectory(dir=folder) as scratch, ExitStack() as running:
        homes = {name: Path(scratch, str(index)) for index, name in enumerate(recipes)}
        runs = {name: running.enter_context(training(recipes[name], homes[name], *overrides)) for name in recipes}
        rows = {name: follow(runs[name], homes[name], QUALITY_STEPS, patience=1) for name in recipes}
    return {name: mean(row["loss"] for row in rows[name][-FINAL_STEPS:]) for name in rows}


def keeps_quality(seeds: list[dict[str, float]]) -> bool:
    """Judges the mean over seeds, since training amplifies any rounding, and single runs scatter either way."""
    baseline, *others = seeds[0]
    changes = {name: [losses[name] / losses[baseline] - 1 for losses in seeds] for name in others}
    for name, each in changes.items():
        print(f"{name}: {mean(each):+.2%} on average, from {min(each):+.2%} to {max(each):+.2%}")
    return all(abs(mean(each)) <= QUALITY_TOLERANCE for each in changes.values())


def quality(folder: Path, arguments: argparse.Namespace) -> None:
    overrides, base = arguments.overrides, None
    if arguments.base:
        with training(quality_recipe(arguments.base, QUALITY_SETTINGS[0], 0), folder, *overrides) as process:
            process.wait()
        overrides, base = [each for each in overrides if not each.startswith("model.")], folder / "run"

    def losses_of(seed: int) -> dict[str, float]:
        recipes = {name: quality_recipe(arguments.text, name, seed, base) for name in arguments.settings}
        losses = final_losses(folder, recipes, overrides)
        print(f"Seed {seed}:", "; ".join(f"{name} {loss:.4f}" for name, loss in losses.items()), flush=True)
        return losses

    with ThreadPoolExecutor(arguments.seeds if arguments.together else 1) as pool:
        raise SystemExit(not keeps_quality(list(pool.map(losses_of, range(arguments.seeds)))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    checks.add_parser("jpeg")
    losses = checks.add_parser("quality")
    losses.add_argument("text", type=Path)
    losses.add_argument("overrides", nargs="*", metavar="key=value")
    losses.add_argument("--seeds", type=int, default=4)
    losses.add_argument("--settings", nargs="+", choices=QUALITY_SETTINGS, default=QUALITY_SETTINGS)
    losses.add_argument("--base", type=Path)
    losses.add_argument("--together", action="store_true", help="all seeds at once")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        if arguments.check == "jpeg":
            jpeg(Path(scratch))
        else:
            quality(Path(scratch), arguments)

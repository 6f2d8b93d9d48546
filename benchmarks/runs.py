"""Two checks that go through the `vlm train` command itself, on one GPU.

python -m benchmarks.runs jpeg            vlm-1b from JPEG files on disk, to compare with its row in results.json
python -m benchmarks.runs quality TEXT    the same 300 steps on a text file in bf16, with bf16 state and in float8
"""

import argparse
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.product import SETTINGS, recipe_for
from benchmarks.workloads import WORKLOADS
from vlm.config.recipe import Recipe
from vlm.train.metrics import read_rows

JPEG_STEPS, JPEG_WARM_UP_STEPS = 10, 3
TEMPLATE_TOKENS = 6  # about what the byte tokenizer's chat template adds to a row
QUALITY_DECODER = {"width": 1024, "layers": 10, "heads": 16, "kv_heads": 4, "mlp_width": 2816}
QUALITY_SETTINGS = {"fp32 state": {}, "bf16 state": SETTINGS["bf16"], "float8": {"precision": "fp8"}}
QUALITY_SETTINGS["float8, bf16 state"] = SETTINGS["fp8"]


def start_training(recipe: Recipe, folder: Path) -> subprocess.Popen[bytes]:
    folder.mkdir(exist_ok=True)
    recipe.replace(output=str(folder / "run")).save(folder / "recipe.yaml")
    return subprocess.Popen([sys.executable, "-m", "vlm", "train", str(folder / "recipe.yaml")])


def write_photo(path: Path, seed: int) -> None:
    """640 × 480 and about 150 kB, as COCO's photos are."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(200, size=(30, 40, 3), dtype=np.uint8)).resize((640, 480))
    Image.fromarray(np.asarray(shapes) + random.integers(40, size=(480, 640, 3), dtype=np.uint8)).save(path, quality=90)


def jpeg_recipe(folder: Path) -> Recipe:
    """Writes one epoch of vlm-1b's samples, each with a photo of its own."""
    workload, random = WORKLOADS["vlm-1b"], np.random.default_rng(0)
    lengths = np.tile(workload.lengths(), JPEG_STEPS + 4)  # more, so that decoding goes on until the end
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


def jpeg(folder: Path) -> None:
    """Times by the wall clock, so that all the waiting between steps counts."""
    process, reached = start_training(jpeg_recipe(folder), folder), {}
    while process.poll() is None and len(steps := read_rows(folder / "run" / "metrics.jsonl")) < JPEG_STEPS:
        reached.setdefault(len(steps), time.perf_counter())
        time.sleep(0.005)
    seconds = time.perf_counter() - reached[JPEG_WARM_UP_STEPS]
    process.kill()  # spares the checkpoint
    if process.wait() > 0:
        raise SystemExit("The run failed.")
    tokens = sum(step["tokens"] for step in steps[JPEG_WARM_UP_STEPS:])
    print(f"vlm-1b from JPEG files: {tokens / seconds:,.0f} tokens/s, {tokens:,} tokens in {seconds:.2f} s")


def quality(folder: Path, text: Path) -> None:
    data = {"train": str(text.resolve()), "max_length": 512, "valid_fraction": 0.05}
    train = {"steps": 300, "batch_size": 16, "lr": 3e-4, "warmup_steps": 30, "valid_every": 300}
    recipes = {
        name: Recipe(model={"language": QUALITY_DECODER}, data=data, train=train | settings)
        for name, settings in QUALITY_SETTINGS.items()
    }
    for process in [start_training(recipe, folder / name) for name, recipe in recipes.items()]:
        process.wait()
    for name in recipes:
        steps = read_rows(folder / name / "run" / "metrics.jsonl")
        final = mean(step["loss"] for step in steps[-20:])
        print(f"{name:20} last 20 steps {final:.4f}, validation {steps[-1]['valid_loss']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    checks = parser.add_subparsers(dest="check", required=True)
    checks.add_parser("jpeg")
    checks.add_parser("quality").add_argument("text", type=Path)
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        jpeg(Path(scratch)) if arguments.check == "jpeg" else quality(Path(scratch), arguments.text)

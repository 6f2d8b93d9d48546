"""Small data sets on disk, and recipes for the tiny presets."""

import json
import random

import numpy as np
from PIL import Image

from vlm.recipe.load import load_recipe
from vlm.recipe.schema import Recipe
from vlm.train.metrics import read_rows

SMALL = {"width": 48, "mlp_width": 70, "heads": 6, "kv_heads": 3}  # nothing here divides by 4, nor the key heads by 2
DECODERS = {
    "llama": {"base": "llama-tiny", "tied": True, **SMALL},
    "gpt2": {"base": "gpt2-tiny", "width": 48, "mlp_width": 70, "heads": 3, "vocab_size": 331},
    "mamba": {"base": "mamba-tiny", "width": 21, "layers": 4},
}


def write_conversations(folder, image_counts=(0, 1, 2, 1, 1, 0, 2, 1, 1, 1, 0, 1, 2, 1), name="train.json"):
    """A row for each count of images. Rows take their images from five, so that some share a prefix."""
    folder.mkdir(exist_ok=True)
    pixels, words = np.random.default_rng(0), random.Random(0)
    for index in range(5):
        Image.fromarray(pixels.integers(256, size=(20 + index, 30, 3), dtype=np.uint8)).save(folder / f"{index}.png")
    rows = []
    for index, count in enumerate(image_counts):
        question, answer = ("".join(words.choices("abcdef ", k=words.randint(2, 20))) + "." for _ in "qa")
        turns = [{"from": "human", "value": "<image>\n" * count + question}, {"from": "gpt", "value": answer}]
        turns += [{"from": "human", "value": "More?"}, {"from": "gpt", "value": "No."}] * (index % 3 == 0)
        rows.append({"image": [f"{words.randrange(5)}.png" for _ in range(count)], "conversations": turns})
    (folder / name).write_text(json.dumps(rows))
    return folder / name


def write_text(folder):
    words = random.Random(0)
    documents = [" ".join(words.choices(["to", "be", "or", "not"], k=words.randint(1, 15))) for _ in range(200)]
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return folder / "text.jsonl"


def tiny_recipe(folder, kind="vlm"):
    """`kind` is vlm, or a text family in DECODERS."""
    train = {"steps": 3, "batch_size": 7, "lr": 1e-3, "weight_decay": 0.1, "token_budget": 150}
    if kind == "vlm":
        model, data = {"vision": "vit-tiny", "language": DECODERS["llama"]}, {"train": str(write_conversations(folder))}
    else:
        model, data = {"language": DECODERS[kind]}, {"train": str(write_text(folder)), "max_length": 45}
    return Recipe(model=model, data=data, train=train, output=str(folder / "run"))


def shallow_recipe(folder, kind="vlm"):
    """With two blocks, a last one and another, since a run's time goes with the number of tensors."""
    return load_recipe(tiny_recipe(folder, kind), ["model.language.layers=2"])


def metrics(run, *keys):
    """(steps, keys) of a run's metrics."""
    return np.array([[row[key] for key in keys] for row in read_rows(run / "metrics.jsonl")])

"""Draws the shapes that docs/guides/rewards.md and docs/guides/preferences.md count.

python examples/shapes.py shapes
"""

import argparse
import json
import random
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

IMAGES = {"train": 80, "valid": 16, "test": 50}
KINDS, MOST = ("circles", "squares"), 4  # of each kind
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
CELLS, CELL = 4, 128  # along a side, and their pixels


def draw(counts: dict[str, int], chance: random.Random) -> Image.Image:
    """Each shape has a cell to itself, so none hides another."""
    image = Image.new("RGB", (CELLS * CELL,) * 2, "white")
    pen, kinds = ImageDraw.Draw(image), [kind for kind, count in counts.items() for _ in range(count)]
    for kind, cell in zip(kinds, chance.sample(list(product(range(CELLS), repeat=2)), len(kinds)), strict=True):
        size = chance.randint(56, 96)
        left, top = (each * CELL + chance.randint(6, CELL - size - 6) for each in cell)
        (pen.ellipse if kind == "circles" else pen.rectangle)(
            (left, top, left + size, top + size), chance.choice(COLOURS)
        )
    return image


def write(folder: Path, split: str, images: int) -> None:
    """Questions with their answers, and the same as pairs, in which the rejected count is off by one or two."""
    folder.mkdir(parents=True, exist_ok=True)
    chance, questions, pairs = random.Random(split), [], []
    for number in range(images):
        counts = {kind: chance.randint(0, MOST) for kind in KINDS}
        draw(counts, chance).save(folder / (name := f"{split}-{number}.png"))
        for kind, count in counts.items():
            asked = {"image": name, "question": f"How many {kind} are there? Answer with a number."}
            wrong = chance.choice([each for each in range(count - 2, count + 3) if each >= 0 and each != count])
            questions.append(asked | {"answer": str(count)})
            pairs.append(asked | {"chosen": str(count), "rejected": str(wrong)})
    for name, rows in ((split, questions), (f"{split}-pairs", pairs)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    for split, images in IMAGES.items():
        write(parser.parse_args().folder, split, images)

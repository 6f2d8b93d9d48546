"""A workload's data file and its photos."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.finetuning.cases import Workload
from benchmarks.finetuning.tokenizer import WORDS
from benchmarks.photos import USUAL_SIZE, write_photo
from vlm.files import publishing

ROWS = "train.jsonl"
TOKEN_SIDE = 32  # in pixels, where images keep their size
TEMPLATE_TOKENS = 12  # in a sample for Qwen
FAIR_DRAW = 64  # a step of fewer samples takes quantiles of so many, and so leaves less to chance
ASPECTS = (4 / 3, 3 / 4, 16 / 9, 1)


def shapes(workload: Workload) -> list[tuple[int, tuple[int, int]]]:
    """The text's length and the image's size in each of a step's samples."""
    if workload.samples < FAIR_DRAW and not workload.length:
        drawn = shapes(replace(workload, samples=FAIR_DRAW))
        drawn.sort(key=lambda shape: shape[0] + math.prod(shape[1]) / TOKEN_SIDE**2)
        return [drawn[(2 * at + 1) * FAIR_DRAW // (2 * workload.samples)] for at in range(workload.samples)]
    random = np.random.default_rng(0)

    def draw(median: int, sigma: float, least: int, most: int) -> np.ndarray:
        return random.lognormal(np.log(median), sigma, workload.samples).clip(least, most)

    lengths = draw(*workload.text).astype(int).tolist()
    if workload.image_tokens is None:
        return [(length, USUAL_SIZE) for length in lengths]
    areas, aspects = draw(*workload.image_tokens), random.choice(ASPECTS, workload.samples)
    columns = np.sqrt(areas * aspects).round()
    rows = np.minimum(np.sqrt(areas / aspects).round(), workload.image_tokens[-1] // columns)
    sizes = TOKEN_SIDE * np.stack([columns, rows], 1).astype(int)
    if workload.length:
        lengths = (workload.length - TEMPLATE_TOKENS - columns * rows).astype(int).tolist()
    return list(zip(lengths, map(tuple, sizes.tolist()), strict=True))


def answer_lengths(workload: Workload) -> list[int]:
    """Of those that the model is made to write."""
    return np.random.default_rng(2).integers(*workload.new_tokens, workload.samples, endpoint=True).tolist()


def write_samples(workload: Workload, steps: int, folder: Path) -> None:
    """Words and photos never repeat. The shapes do, so that the first step's samples are a fair share of the file."""
    random, (lengths, sizes) = np.random.default_rng(1), zip(*shapes(workload) * steps, strict=True)
    rows = [
        {"image": f"{index}.jpg"}
        | {key: " ".join(random.choice(WORDS, count)) for key, count in _words(workload, length).items()}
        for index, length in enumerate(lengths)
    ]
    with publishing(folder) as scratch, ThreadPoolExecutor() as pool:
        scratch.mkdir()
        list(pool.map(write_photo, (scratch / row["image"] for row in rows), range(len(rows)), sizes))
        (scratch / ROWS).write_text("".join(json.dumps(row) + "\n" for row in rows))


def _words(workload: Workload, length: int) -> dict[str, int]:
    """In each column. The question has half of the text."""
    question = {"question": length // 2 + (length % 2 if workload.length else 0)}
    if workload.pairs:
        return question | {"chosen": length // 4, "rejected": length // 4}
    return question if workload.new_tokens else question | {"answer": length // 2}

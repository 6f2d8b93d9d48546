"""A step's samples as a peer is fastest on them: processed beforehand, sorted by length, and with no padding mask."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.finetuning.trial import Trial
from vlm.batch import IGNORE_INDEX

T = TypeVar("T")
Row = dict[str, Any]
Inputs = dict[str, Tensor]
FOR_EACH_TOKEN = ("input_ids", "labels", "attention_mask", "token_type_ids", "mm_token_type_ids")


def first_rows(trial: Trial) -> list[Row]:
    """Those of one step, with their images decoded."""
    rows = map(json.loads, trial.rows.read_text().splitlines()[: trial.workload.samples])
    return in_threads(lambda row: row | {"image": Image.open(trial.rows.with_name(row["image"])).copy()}, list(rows))


def turn(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "image"}] * (role == "user") + [{"type": "text", "text": text}]}


def encode(row: Row, processor: Any) -> Inputs:
    """A row without an answer becomes a prompt."""
    is_prompt = "answer" not in row
    chat = [turn("user", row["question"]), *([] if is_prompt else [turn("assistant", row["answer"])])]
    text = processor.apply_chat_template(chat, add_generation_prompt=is_prompt)
    return dict(processor(text=[text], images=[[row["image"]]], return_tensors="pt").to(torch.bfloat16))


def first_step(trial: Trial, processor: Any) -> list[Inputs]:
    def labelled(row: Row) -> Inputs:
        inputs = encode(row, processor)
        del inputs["attention_mask"]  # padding on the right needs none
        answer = slice(-len(row["answer"].split()) - 2, -1)  # with the turn's end, but not the line's
        labels = torch.full_like(inputs["input_ids"], IGNORE_INDEX)
        labels[:, answer] = inputs["input_ids"][:, answer]
        return inputs | {"labels": labels}

    return sorted(in_threads(labelled, first_rows(trial)), key=lambda sample: sample["input_ids"].numel())


def in_threads(function: Callable[[Row], T], rows: list[Row]) -> list[T]:
    with ThreadPoolExecutor() as pool:  # the first call sets a tokenizer up, which threads cannot do at once
        return [function(rows[0]), *pool.map(function, rows[1:])]


def collate(samples: list[Inputs], pad_id: int, device: torch.device, side: str = "right") -> Inputs:
    def join(key: str) -> Tensor:
        parts = [sample[key].to(device) for sample in samples]
        if key not in FOR_EACH_TOKEN:
            return torch.cat(parts)
        padding = {"input_ids": pad_id, "labels": IGNORE_INDEX}.get(key, 0)
        return pad_sequence([part[0] for part in parts], batch_first=True, padding_value=padding, padding_side=side)

    return {key: join(key) for key in samples[0]}

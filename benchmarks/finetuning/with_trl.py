"""The peer of TRL's trainers, with Liger's layers, bf16 adapters and no recomputation. The fused head is TRL's own."""

import time
from tempfile import gettempdir
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from benchmarks.finetuning import card
from benchmarks.finetuning.batches import Inputs, Row, encode, first_rows, in_threads, turn
from benchmarks.finetuning.cases import GROUP
from benchmarks.finetuning.peer import Finetuner, Peer
from benchmarks.finetuning.reward import lottery
from benchmarks.finetuning.trial import Trial
from benchmarks.finetuning.with_liger import load_with_liger
from benchmarks.finetuning.with_transformers import decoding_attention
from benchmarks.results import Result

SETTINGS = {
    "output_dir": gettempdir(),
    "save_strategy": "no",
    "logging_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "learning_rate": 1e-5,
    "gradient_checkpointing": False,
    "bf16": False,  # every weight is in bf16 already, and autocasting would only add casts
}


def example(row: Row) -> Row:
    answers = {key: [turn("assistant", row[key])] for key in ("chosen", "rejected") if key in row}
    return {"images": [row["image"]], "prompt": [turn("user", row["question"])], **answers}


def as_dataset(rows: list[Row]) -> Dataset:
    """Its images stay decoded."""

    def look_up(batch: dict[str, list[int]]) -> dict[str, list[Any]]:
        examples = [example(rows[at]) for at in batch["prompt"]]
        return {key: [each[key] for each in examples] for key in examples[0]}

    return Dataset.from_dict({key: range(len(rows)) for key in example(rows[0])}).with_transform(look_up)


class Dpo(Finetuner):
    """The trainer's collator and loss, the reference's pass included, on pairs that are collated beforehand."""

    def load(self) -> Any:
        return load_with_liger(self.trial, fused_loss=False)

    def sorted_samples(self) -> list[Row]:
        def with_length(row: Row) -> Row:
            sides = (encode(row | {"answer": row[key]}, self.processor) for key in ("chosen", "rejected"))
            return row | {"tokens": sum(side["input_ids"].numel() for side in sides)}

        rows = sorted(in_threads(with_length, first_rows(self.trial)), key=self.length)
        self.trainer = DPOTrainer(
            self.model,
            args=DPOConfig(max_length=None, **SETTINGS),
            train_dataset=as_dataset(rows),
            processing_class=self.processor,
        )
        return rows

    def length(self, sample: Row) -> int:
        return sample["tokens"]

    def collate(self, samples: list[Row]) -> Inputs:
        return dict(self.trainer.data_collator(list(map(example, samples))).to(card.DEVICE, torch.bfloat16))

    def weight(self, batch: Inputs) -> int:
        return len(batch["input_ids"])

    def loss(self, batch: Inputs) -> Tensor:
        return self.trainer.compute_loss(self.model, batch)


class StepEnds(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        card.synchronize()
        self.times.append(time.perf_counter())


class Trainer(GRPOTrainer):
    """Its first step only warms up, and so takes the answers that an earlier trainer wrote, if one has."""

    written: list[Any]

    def _generate(self, *arguments: Any, **options: Any) -> Any:
        if self.state.global_step or not self.written:
            with decoding_attention():
                self.written[:] = [super()._generate(*arguments, **options)]
        return self.written[0]


class Grpo(Peer):
    """The trainer's own loop, which writes all of a step's answers in one batch."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.rows, self.new_tokens, self.written = first_rows(trial), trial.workload.new_tokens[1], list[Any]()
        prompts = (encode(row, self.processor)["input_ids"].numel() for row in self.rows)
        self.tokens = GROUP * sum(prompt + self.new_tokens for prompt in prompts)

    def load(self) -> Any:
        return load_with_liger(self.trial, fused_loss=False)

    def rehearse(self) -> None:
        self._train(size=4, steps=1)

    def seconds_a_step(self, size: int) -> float:
        timed = self.trial.case.pace.peer_timed
        ends = self._train(size, 1 + timed)
        return (ends[-1] - ends[0]) / timed

    def _train(self, size: int, steps: int) -> list[float]:
        def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
            assert {len(ids) for ids in completion_ids} == {self.new_tokens}, "an answer has ended early"
            return [lottery("", {}) for _ in completion_ids]

        answers, ends, data = GROUP * len(self.rows), StepEnds(), as_dataset(self.rows)
        settings = GRPOConfig(
            num_generations=GROUP,
            max_completion_length=self.new_tokens,
            per_device_train_batch_size=min(size, answers),
            gradient_accumulation_steps=max(answers // size, 1),
            shuffle_dataset=False,
            max_steps=steps,
            **SETTINGS,
        )
        trainer = Trainer(self.model, reward, settings, data, processing_class=self.processor, callbacks=[ends])
        trainer.written = self.written
        trainer.train()
        return ends.times


def measure(trial: Trial) -> Result:
    return (Dpo if trial.workload.pairs else Grpo)(trial).measure()

"""A peer's side, at the fastest of several sizes of micro-batch."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoProcessor

from benchmarks.finetuning import card
from benchmarks.finetuning.batches import Inputs, collate, first_step
from benchmarks.finetuning.trial import Trial
from benchmarks.results import Result
from vlm.batch import IGNORE_INDEX
from vlm.kernels.allocator import is_out_of_memory, tune_allocator


class Peer(ABC):
    tokens: int  # in a step

    def __init__(self, trial: Trial) -> None:
        self.trial, self.first_step = trial, dict[str, int]()
        tune_allocator(card.DEVICE)
        self.model, self.processor = self.load(), AutoProcessor.from_pretrained(trial.model)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        card.claim(trial, shows_cap=True)  # loading is not held to a cap

    @abstractmethod
    def load(self) -> Any: ...

    @abstractmethod
    def rehearse(self) -> None:
        """Compiles its kernels, in little memory."""

    @abstractmethod
    def seconds_a_step(self, size: int) -> float: ...

    def measure(self) -> Result:
        if self.trial.wait_for_turn:
            self.rehearse()
        card.take_turn(self.trial)
        sizes = sorted(self.trial.case.micro_batches)
        results = [result for size in sizes for result in self._attempts(size)]
        size = sizes[0]
        while not any(results) and (size := size // 2):
            results += self._attempts(size)
        if not any(results):
            raise RuntimeError("Not even one sample at a time fits.")
        counts = {"trained": sum(weight.numel() for weight in self.trained)} if self.trained else {}
        best = max(filter(None, results), key=lambda result: result["tokens_per_s"])
        return best | self.first_step | counts | {"tokens": self.tokens}

    def _attempts(self, size: int) -> Iterator[Result | None]:
        """One for each way that the peer has to take so many. None if it does not fit."""
        self.model.zero_grad()
        card.release()
        try:
            rate = self.tokens / self.seconds_a_step(size)
            result = {"tokens_per_s": round(rate), "peak_gib": card.peak_gib(), "micro_batch": size}
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            result = None
        print(f"  {size} at a time:", result or "out of memory")
        yield result


class Finetuner(Peer):
    """A plain loop, on inputs that are on the device already. It keeps nothing between steps, so it repeats one."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, fused=True)
        self.samples = self.sorted_samples()
        self.tokens = sum(map(self.length, self.samples))

    def sorted_samples(self) -> list[Any]:
        return first_step(self.trial, self.processor)

    def length(self, sample: Any) -> int:
        return sample["input_ids"].numel()

    def collate(self, samples: list[Any]) -> Inputs:
        return collate(samples, self.processor.tokenizer.pad_token_id, card.DEVICE)

    def weight(self, batch: Inputs) -> int:
        """What its loss is a mean over."""
        return int((batch["labels"] != IGNORE_INDEX).sum())

    def loss(self, batch: Inputs) -> Tensor:
        return self.model(**batch, use_cache=False).loss

    def rehearse(self) -> None:
        """With two shapes, so that a compiler gives up on fixed ones."""
        middle = len(self.samples) // 2
        count = max(2, card.REHEARSAL_TOKENS // 2 // self.length(self.samples[middle]))
        self._step(self._weighted([self.samples[middle:][: count + 1], self.samples[:count]]))

    def seconds_a_step(self, size: int) -> float:
        starts = range(0, len(self.samples), size)[::-1]  # the longest first, to run out of memory at once
        batches = self._weighted([self.samples[start : start + size] for start in starts])
        self._step(batches)
        self.first_step = self.first_step or self.trial.first_step()
        start = time.perf_counter()
        self.losses = [self._step(batches) for _ in range(self.trial.case.pace.peer_timed)]
        seconds = time.perf_counter() - start
        assert all(map(math.isfinite, self.losses)), f"the losses are {self.losses}"
        return seconds / len(self.losses)

    def measure(self) -> Result:
        return super().measure() | {"loss": round(self.losses[-1], 3)}

    def _weighted(self, groups: list[list[Any]]) -> list[tuple[Inputs, float]]:
        batches = list(map(self.collate, groups))
        total = sum(map(self.weight, batches))
        return [(batch, self.weight(batch) / total) for batch in batches]

    def _step(self, batches: list[tuple[Inputs, float]]) -> float:
        total = 0
        for batch, share in batches:
            loss = self.loss(batch) * share
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(total)  # waits for the device

"""The peer of transformers' `generate`, on batches that are sorted by their prompts' lengths and on the device."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText

from benchmarks.finetuning import card
from benchmarks.finetuning.batches import Inputs, collate, encode, first_rows, in_threads
from benchmarks.finetuning.peer import Peer
from benchmarks.finetuning.samples import answer_lengths
from benchmarks.finetuning.trial import Trial
from benchmarks.results import Result

CACHES = "dynamic", "static"  # with the second, `generate` compiles its decoding step and replays it as a CUDA graph


def decoding_attention() -> AbstractContextManager[Any]:
    """Without cuDNN's, which plans anew for every length and so triples a step's time."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


class Generate(Peer):
    """A step is all the images, and its tokens are the answers'."""

    cache = CACHES[0]

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        prompts = in_threads(lambda row: encode(row, self.processor), first_rows(trial))
        asked = zip(prompts, answer_lengths(trial.workload), strict=True)
        self.asked = sorted(asked, key=lambda each: each[0]["input_ids"].numel())
        self.tokens = sum(length for _, length in self.asked)

    def load(self) -> Any:
        model = AutoModelForImageTextToText.from_pretrained(
            self.trial.model, dtype=torch.bfloat16, device_map=card.DEVICE
        )
        return model.requires_grad_(False)

    def rehearse(self) -> None:
        """A static cache compiles for one shape, so this takes all the memory of a batch."""
        self.cache = "static"
        self._warm_up(self._middle(min(self.trial.case.micro_batches)))

    def seconds_a_step(self, size: int) -> float:
        self._warm_up(batch := self._middle(size))
        return self._seconds(batch) * len(self.asked) / len(batch)

    def _attempts(self, size: int) -> Iterator[Result | None]:
        for cache in CACHES:
            self.cache = cache
            yield from (result and result | {"cache": cache} for result in super()._attempts(size))

    def _middle(self, size: int) -> list[tuple[Inputs, int]]:
        """The batch in the middle of the order. That spares it the longest prompts, which need most padding."""
        return self.asked[max(len(self.asked) - size, 0) // 2 :][:size]

    def _warm_up(self, asked: list[tuple[Inputs, int]]) -> None:
        self._seconds([(prompt, min(length, 5)) for prompt, length in asked])

    def _seconds(self, asked: list[tuple[Inputs, int]]) -> float:
        prompts, lengths = zip(*asked, strict=True)
        pad_id = self.processor.tokenizer.pad_token_id
        batch = collate(list(prompts), pad_id, card.DEVICE, side="left")
        width = batch["input_ids"].shape[1]
        ends = width + torch.tensor(lengths, device=card.DEVICE)
        card.synchronize()
        start = time.perf_counter()
        with decoding_attention() if self.cache == "dynamic" else nullcontext():
            answers = self.model.generate(
                **batch,
                do_sample=False,
                cache_implementation=self.cache,
                max_new_tokens=self.trial.workload.new_tokens[1],
                stopping_criteria=[lambda ids, *_, **__: ends <= ids.shape[1]],
            )[:, width:].cpu()
        seconds = time.perf_counter() - start
        assert (answers != pad_id).sum(1).tolist() == list(lengths), "the answers do not have their lengths"
        return seconds


def measure(trial: Trial) -> Result:
    return Generate(trial).measure()

"""The five training workloads: real shapes, with random weights, tokens and pixels."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

TOWER = "clip-l-336"
IMAGE_SIZE, IMAGE_TOKENS = 336, 576
IMAGE_ID = 0  # no text token has it
WARM_UP_STEPS, TIMED_STEPS = 1, 3


class Sample(NamedTuple):
    ids: np.ndarray  # the image's tokens first
    answer: int  # how many of the last tokens are supervised
    image: int | None  # which of the step's images it shows


@dataclass(frozen=True)
class Workload:
    decoder: str
    text: tuple[int, float, int, int]  # log-normal lengths: median, σ, least, most
    supervised: float  # the share of the text, at its end
    peer_micro_batch: int  # the fastest that was found
    samples: int = 128
    samples_per_image: int | None = 1
    trains_decoder: bool = True

    @property
    def images(self) -> int:
        return math.ceil(self.samples / self.samples_per_image) if self.samples_per_image else 0

    def lengths(self) -> np.ndarray:
        """Of the texts. Every step has the same ones, so that the peer meets no new shape while it is timed."""
        median, sigma, least, most = self.text
        return np.random.default_rng(0).lognormal(np.log(median), sigma, self.samples).clip(least, most).astype(int)

    def step(self, step: int, vocabulary: int) -> list[Sample]:
        random = np.random.default_rng(step)
        image_ids = np.full(IMAGE_TOKENS if self.images else 0, IMAGE_ID)
        return [
            Sample(
                ids=np.concatenate([image_ids, random.integers(IMAGE_ID + 1, vocabulary, length)]),
                answer=round(length * self.supervised),
                image=index // self.samples_per_image if self.samples_per_image else None,
            )
            for index, length in enumerate(self.lengths())
        ]

    @property
    def tokens(self) -> int:
        """In one step, with each sample counted in full."""
        return int(self.lengths().sum()) + self.samples * IMAGE_TOKENS * bool(self.images)


CONVERSATION = (150, 1.0, 16, 1472)
WORKLOADS = {
    "vlm-1b": Workload("llama-1b", CONVERSATION, 1 / 2, peer_micro_batch=16),
    "vqa-1b": Workload("llama-1b", (24, 0.0, 24, 24), 4 / 24, peer_micro_batch=32, samples_per_image=8),
    "llama-1b": Workload("llama-1b", (2048, 0.0, 2048, 2048), 1, 16, samples=32, samples_per_image=None),
    "llava-7b-align": Workload("llama-7b", (15, 0.4, 4, 64), 1, peer_micro_batch=16, trains_decoder=False),
    "llava-7b": Workload("llama-7b", CONVERSATION, 1 / 2, peer_micro_batch=3),  # faster than 16 with recomputation
}

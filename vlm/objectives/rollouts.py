"""Answers that the model in training writes, with their rewards."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from vlm.batch import IGNORE_INDEX, Example
from vlm.data.instructions.corpus import Corpus
from vlm.data.loader import naming_row
from vlm.errors import InputError, RunError
from vlm.evaluate.answering import answer_text
from vlm.evaluate.record import Answer
from vlm.generate.engine import new_generator
from vlm.generate.generator import Request
from vlm.generate.sampling import Sampling
from vlm.models.model import AnyModel
from vlm.objectives.objective import Policy
from vlm.objectives.rewards import Rewards, record_at

MOST_AT_ONCE = 256


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    surprise: float = 0.0  # minus the sum of their log-probabilities
    text: str = ""
    cut: bool = False
    rewards: list[float] = field(default_factory=list)

    def after(self, prompt: Example) -> Example:
        """Its last token is only a target."""
        ids = np.concatenate([prompt.ids, np.array(self.tokens[:-1], prompt.ids.dtype)])
        return replace(prompt, ids=ids, targets=np.concatenate([np.full(len(prompt) - 1, IGNORE_INDEX), self.tokens]))


Asked = Sequence[tuple[int, Sequence[Sampling]]]  # rows, each with a sampling for each of its answers


def roll_out(policy: Policy, corpus: Corpus, rewards: Rewards, asked: Asked, room: int) -> list[list[Rollout]]:
    """The ranks share the rows, and all get the whole result, or the same error."""
    world, groups, fault = policy.world, [], None
    share = asked[world.dp_rank :: world.dp]
    with policy.for_inference(shares_features=True) as model:
        try:
            prompts = [corpus.example(row) for row, _ in share]
            groups = _write(model, corpus, prompts, share, room)
            for (row, _), prompt, group in zip(share, prompts, groups, strict=True):
                _reward(group, row, prompt, corpus, rewards)
        except (InputError, RunError) as error:
            fault = error
    if fault := world.first(fault):
        raise fault
    shares = world.gather(groups)
    return [shares[at % world.dp][at // world.dp] for at in range(len(asked))]


def _write(model: AnyModel, corpus: Corpus, prompts: list[Example], asked: Asked, room: int) -> list[list[Rollout]]:
    """An answer ends at an image's placeholder, which a model on transformers' modules could not be given back."""
    groups = [[Request(prompt, room, each) for each in own] for prompt, (_, own) in zip(prompts, asked, strict=True)]
    rollouts = {request: Rollout() for group in groups for request in group}
    at_once, placeholders = max(1, min(len(rollouts), MOST_AT_ONCE)), corpus.processor.placeholder_ids
    with closing(new_generator(model, corpus.processor, batch_size=at_once)) as generator:
        for request in rollouts:
            generator.submit(request)
        while len(generator):
            for event in generator.step():
                if event.error is not None:
                    with naming_row(event.request.prompt.origin):
                        raise event.error
                rollout = rollouts[event.request]
                rollout.tokens.append(event.stop_token if event.token is None else event.token)
                rollout.surprise -= event.log_probability
                rollout.cut = event.end != "stop"
                if event.token in placeholders:
                    generator.cancel(event.request)
    return [[rollouts[request] for request in group] for group in groups]


def _reward(group: list[Rollout], row: int, prompt: Example, corpus: Corpus, rewards: Rewards) -> None:
    record, conversation, processor = record_at(corpus, row), corpus.conversation(row), corpus.processor
    for rollout in group:
        tokens = rollout.tokens if rollout.cut else rollout.tokens[:-1]
        text = answer_text(tokens, prompt, processor, corpus.data.special_tokens, rollout.cut)
        rollout.text = processor.in_pixels(text, conversation)
        rollout.rewards = rewards(record, Answer(rollout.text, rollout.cut))

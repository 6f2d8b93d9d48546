"""Three passes over the rows: which lack an answer, the answering, and each row with its own."""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from vlm.console import log, progress, quiet
from vlm.data.conversation import Conversation
from vlm.errors import InputError, Problem, RunError
from vlm.evaluate.answerer import Answerer, Settings
from vlm.evaluate.answering import Request, answer
from vlm.evaluate.folder import AnswerCache, answer_keys, digest
from vlm.evaluate.record import Answer
from vlm.evaluate.rows import Row
from vlm.generate.sampling import GREEDY
from vlm.generate.schema import Schema
from vlm.kernels.allocator import tune_allocator
from vlm.parallel.launch import launch
from vlm.parallel.signals import Stopped
from vlm.parallel.world import own_device
from vlm.prediction.inputs import Inputs, Question
from vlm.prediction.journal import answers_in
from vlm.weights.source import build_model, resolve_precision

DONE = -1


@dataclass(frozen=True)
class Plan:
    """For each row, the number of its turn: rows that follow one another with the same images share one."""

    turns: np.ndarray

    def share(self, rank: int, ranks: int) -> np.ndarray:
        return (self.turns != DONE) & (self.turns % ranks == rank)


class Labeller:
    """Opening one reads no weights. They are loaded only if the journal lacks an answer."""

    def __init__(self, inputs: Inputs, settings: Settings, journal: Path) -> None:
        self._inputs, self._settings, self._journal = inputs, settings, journal
        answerer, decoding = Answerer(settings), settings.decoding
        self._source = answerer.source
        if decoding.schema is not None:
            Schema(decoding.schema, self._source.processor)
        self.identity = digest(answerer.identity, decoding.schema, asdict(decoding.sampling))

    def plan(self) -> Plan:
        """Whatever stops the command does so here. A row that failed before is tried again."""
        return Plan(np.fromiter(self._turns(), np.int32))

    def answer(self, plan: Plan, devices: int | None) -> None:
        """Appends to the journal. Each device has a whole model of its own."""
        ranks = min(devices or torch.cuda.device_count() or 1, int(plan.turns.max()) + 1)
        if ranks == 1:
            self.answer_here(plan.share(0, 1))
        elif ranks > 1:
            log.info(f"Answering on {ranks} devices. The progress shown is the first one's.")
            try:
                launch(_answer_share, ranks, self._inputs, self._settings, self._journal, self.identity, plan)
            except Stopped:
                raise RunError("Stopped. Run the same command to go on.") from None

    def answer_here(self, share: np.ndarray) -> None:
        settings, processor, cache = self._settings, self._source.processor, AnswerCache(self._journal)
        keys: dict[str, str] = {}

        def requests() -> Iterator[tuple[str, Request]]:
            """Under their places, so that a seeded sample follows from nothing but the seed and the row."""
            for place, (row, is_own) in enumerate(zip(self._inputs.rows(), share, strict=False)):
                if is_own and not (question := self._inputs.question(row)).error:
                    keys[str(place)] = self._key(place, question.conversation)
                    yield str(place), Request.of(question.conversation, (), processor, settings.decoding)

        tune_allocator(device := own_device())
        model = build_model(self._source, resolve_precision(settings.precision, device), device, settings.model)
        with progress("Answering", int(share.sum())) as advance:
            for batch in answer(model, processor, requests(), settings.decoding):
                cache.append({keys.pop(place): each for place, each in batch.items()})
                advance(len(batch))

    def results(self) -> Iterator[tuple[Row, Question, Answer]]:
        with answers_in(self._journal) as find, closing(self._inputs.tracked_rows("Writing")) as rows:
            for place, row in enumerate(rows):
                conversation, error = question = self._inputs.question(row)
                found = Answer(None, error=error) if error else find(self._key(place, conversation))
                found = found or Answer(None, error="the row or its image changed meanwhile. Run the command again.")
                if found.text and self._settings.decoding.schema is None:
                    found = found._replace(text=self._source.processor.in_pixels(found.text, conversation))
                yield row, question, found

    def _turns(self) -> Iterator[int]:
        turn, shown, problem = DONE, None, None
        known = asked = 0
        with answers_in(self._journal) as find, closing(self._inputs.tracked_rows("Reading")) as rows:
            for place, row in enumerate(rows):
                conversation, error = self._inputs.question(row)
                images = [image.key for image in conversation.images]
                if images and not self._source.config.has_tower:
                    raise InputError(f"{self._settings.model} reads only text. Name a vision-language model.")
                if error:
                    problem = problem or Problem(row.reader.file.name, row.number, error)
                    yield DONE
                elif (found := find(self._key(place, conversation))) and not found.error:
                    known += 1
                    yield DONE
                else:
                    asked += 1
                    turn, shown = turn + (not images or images != shown), images
                    yield turn
        if not known + asked:
            hint = "" if self._inputs.prompt is not None else " Rows without a question need --prompt."
            raise InputError(f"None of the rows can be asked. {problem}{hint}")
        if known:
            log.info(f"Resuming: {known:,} of {known + asked:,} answers are in {self._journal} already.")

    def _key(self, place: int, conversation: Conversation) -> str:
        """A row keeps its greedy answer when others are added. Each copy of a row gets a sample of its own."""
        is_sampled = self._settings.decoding.sampling != GREEDY
        return digest(answer_keys(self.identity, [conversation]), is_sampled and place)


def _answer_share(inputs: Inputs, settings: Settings, journal: Path, identity: str, plan: Plan) -> None:
    with quiet():  # the parent has said what there was to say about the model
        labeller = Labeller(inputs, settings, journal)
    if labeller.identity != identity:
        raise RunError(f"{settings.model} changed while it was being opened. Name one checkpoint of a running job.")
    labeller.answer_here(plan.share(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))

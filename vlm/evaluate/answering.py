"""Asks a model many questions, in an order that wastes little, and gives each answer the room that it needs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from statistics import fmean
from typing import Any, NamedTuple

from vlm.batch import Example, short_hash
from vlm.console import log
from vlm.data.conversation import Conversation
from vlm.data.processor import Processor
from vlm.errors import InputError, RowError
from vlm.evaluate.extraction import opening_tag, tag_left_open
from vlm.evaluate.record import Answer
from vlm.generate import generator as generation
from vlm.generate.engine import new_generator
from vlm.generate.sampling import GREEDY, Sampling
from vlm.generate.schema import Schema
from vlm.models.model import AnyModel

BATCH_SIZE = 32
SORTED_TOGETHER = 2048  # questions that are tokenized at once and then sorted by length
PASS_PROMPTS = 32  # a GPU takes longer to read so many than the host to tokenize them
LONG_PROMPT = 16_384
LONGEST_PROMPT = 32_768  # unless the model states more positions
CUE_TOKENS = 16  # at the end of a prompt, in which a template may open the reasoning

# Without a limit of the user's, an answer is looked at when it has this many tokens, and each time that they double.
FIRST_STEP = 256
# The tokens that any answer then gets, and those of one that neither loops nor babbles.
PLAIN = 256, 2048
WITH_TAGGED_REASONING = 1024, 8192
PHRASE = 16  # tokens
BABBLE = 0.15  # a trained model gives its likeliest tokens several times this probability, on average


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int | None = None  # by default each answer gets the room that it needs
    special_tokens: tuple[str, ...] = ()  # read as tokens in questions, and kept in answers
    batch_size: int = BATCH_SIZE
    schema: Mapping[str, Any] | None = None  # of JSON, under which every answer that ends is valid
    sampling: Sampling = GREEDY  # each question's draws follow from the seed and its key


class Request(NamedTuple):
    conversation: Conversation
    room: int  # the tokens that its references call for

    @classmethod
    def of(
        cls, conversation: Conversation, references: Sequence[str], processor: Processor, decoding: Decoding
    ) -> "Request":
        # No token is shorter than a byte, which spares most references the tokenizer.
        texts = (reference.encode(errors="replace") for reference in references if decoding.max_new_tokens is None)
        long = [text.decode() for text in texts if _room_for(len(text)) > FIRST_STEP]
        return cls(conversation, _room_for(max(map(len, processor.encode_text(long))) if long else 0))


@dataclass
class _Draft:
    """An answer in the making."""

    key: str
    prompt: Example
    room: int
    tokens: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # of each token


def by_image(requests: Mapping[str, Request]) -> list[list[str]]:
    """The keys, with those together whose conversations show the same images."""
    groups = defaultdict(list)
    for key, request in requests.items():
        groups[tuple(image.key for image in request.conversation.images) or key].append(key)
    return list(groups.values())


def answer(
    model: AnyModel,
    processor: Processor,
    requests: Mapping[str, Request] | Iterable[tuple[str, Request]],
    decoding: Decoding,
) -> Iterator[dict[str, Answer]]:
    """Yields answers under their requests' keys as they end. It reads at most `SORTED_TOGETHER` requests ahead."""
    pairs = iter(requests.items() if isinstance(requests, Mapping) else requests)
    schema = None if decoding.schema is None else Schema(decoding.schema, processor)
    drafts: dict[generation.Request, _Draft] = {}
    with closing(new_generator(model, processor, batch_size=decoding.batch_size)) as generator:
        runs_ahead = generator.runs_ahead
        while window := dict(islice(pairs, SORTED_TOGETHER)):
            refused: dict[str, Answer] = {}
            groups = _groups(model, processor, window, decoding, refused)
            # A generator that runs ahead pads nothing, and keeps its device busy while the next are tokenized.
            for count, draft in enumerate(chain.from_iterable(groups if runs_ahead else _longest_first(groups)), 1):
                request = _request(draft, decoding, schema)
                generator.submit(request)
                drafts[request] = draft
                if runs_ahead and count % PASS_PROMPTS == 0 and count > PASS_PROMPTS:
                    yield from _step(generator, drafts, processor, decoding)
                while len(generator) >= 2 * decoding.batch_size:  # those that wait have their images decoded meanwhile
                    yield from _step(generator, drafts, processor, decoding)
            if refused:
                yield refused
            # Nothing is left for the next window, so that a reader who wants them in order holds no more than one.
            while len(generator):
                yield from _step(generator, drafts, processor, decoding)


def _groups(
    model: AnyModel,
    processor: Processor,
    requests: Mapping[str, Request],
    decoding: Decoding,
    refused: dict[str, Answer],
) -> Iterator[list[_Draft]]:
    """Those with one image together. It adds to `refused` the ones that cannot be asked."""
    for keys in by_image(requests):
        group = []
        for key in keys:
            conversation, room = requests[key]
            try:
                group.append(_Draft(key, _prompt(model, processor, conversation, decoding), room))
            except RowError as error:
                refused[key] = Answer(None, error=str(error))
        if group:
            yield sorted(group, key=lambda draft: -len(draft.prompt))


def _longest_first(groups: Iterable[list[_Draft]]) -> list[list[_Draft]]:
    """So that little is padded, and a lack of memory shows at once."""
    ordered = sorted(groups, key=lambda group: -len(group[0].prompt))
    if ordered and (longest := len(ordered[0][0].prompt)) > LONG_PROMPT:
        log.info(f"The longest prompt has {longest:,} tokens. It comes first, and may take a while.")
    return ordered


def _prompt(model: AnyModel, processor: Processor, conversation: Conversation, decoding: Decoding) -> Example:
    example = processor.prompt(conversation, special_tokens=decoding.special_tokens)
    language = model.config.language
    # Rotary positions have no last one, but far beyond the stated ones a prompt takes hours and gets nonsense.
    limit = language.length_limit or max(language.max_positions, LONGEST_PROMPT)
    if len(example) > limit:
        remedy = "Shorten the question" + (", or lower --max-tiles." if example.images else ".")
        raise RowError(f"the prompt has {len(example):,} tokens, and this model takes at most {limit:,}. {remedy}")
    return example


def _request(draft: _Draft, decoding: Decoding, schema: Schema | None) -> generation.Request:
    sampling, most = decoding.sampling, max(WITH_TAGGED_REASONING[1], 2 * draft.room)
    if sampling.seed is not None:
        sampling = replace(sampling, seed=short_hash(f"{sampling.seed} {draft.key}".encode()))
    constraint = None if schema is None else schema.constraint()
    return generation.Request(draft.prompt, decoding.max_new_tokens or most, sampling, constraint)


def _step(
    generator: generation.Generator, drafts: dict[generation.Request, _Draft], processor: Processor, decoding: Decoding
) -> Iterator[dict[str, Answer]]:
    """Yields the answers that end with this step, if any do."""
    answers = {}
    for event in generator.step():
        draft = drafts[event.request]
        if event.token is not None:
            draft.tokens.append(event.token)
            draft.probabilities.append(math.exp(event.log_probability))
        if isinstance(event.error, InputError):
            answers[draft.key] = Answer(None, error=str(event.error))
        elif event.error is not None:
            raise event.error
        elif event.end or not _goes_on(draft, processor, decoding):
            generator.cancel(event.request)
            cut = event.end != "stop"
            answers[draft.key] = Answer(_text(draft, processor, decoding, cut), cut)
        if draft.key in answers:
            del drafts[event.request]
    if answers:
        yield answers


def _goes_on(draft: _Draft, processor: Processor, decoding: Decoding) -> bool:
    count = len(draft.tokens)
    if decoding.max_new_tokens is not None or count < FIRST_STEP or count.bit_count() > 1:
        return True
    reasons = bool(opening_tag(_text(draft, processor, decoding, cut=True)))
    return _may_go_on(draft.tokens, draft.probabilities, draft.room, reasons)


def _text(draft: _Draft, processor: Processor, decoding: Decoding, cut: bool) -> str:
    return answer_text(draft.tokens, draft.prompt, processor, decoding.special_tokens, cut)


def answer_text(tokens: Sequence[int], prompt: Example, processor: Processor, keep: Sequence[str], cut: bool) -> str:
    """Reasoning that the template opened and a limit cut gets its tag, or it would pass for an answer."""
    text = processor.decode(tokens, keep=keep).strip()
    if not cut:
        return text
    cue = processor.decode(prompt.ids[-CUE_TOKENS:], skip_special=False).rstrip()
    tag = tag_left_open(cue)
    return f"{tag}\n{text}" if tag and cue.endswith(tag) and tag_left_open(tag + text) else text


def _room_for(reference_tokens: int) -> int:
    """Twice a reference, rounded up to a step. All short ones get the same, so they do not decide what is reused."""
    return max(FIRST_STEP, 1 << (2 * reference_tokens - 1).bit_length())


def _may_go_on(tokens: Sequence[int], probabilities: Sequence[float], room: int, reasons: bool) -> bool:
    """Whether an answer that has not ended gets another step. `room` is what its references call for."""
    least, most = WITH_TAGGED_REASONING if reasons else PLAIN
    if len(tokens) < max(least, room):
        return True
    half = len(tokens) // 2
    return len(tokens) < max(most, 2 * room) and fmean(probabilities[half:]) > BABBLE and not _loops(tokens[half:])


def _loops(tokens: Sequence[int]) -> bool:
    """Greedy decoding seldom leaves a loop."""
    phrases = [tuple(tokens[start : start + PHRASE]) for start in range(len(tokens) - PHRASE + 1)]
    return 4 * len(set(phrases)) <= len(phrases)

"""Asks a model many questions, in batches that waste little."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vlm.batch import Example
from vlm.console import warn_once
from vlm.data.conversation import Conversation
from vlm.data.processor import Processor
from vlm.errors import RowError, RunError
from vlm.evaluate.journal import Answer
from vlm.generate import generate
from vlm.kernels.allocator import is_out_of_memory
from vlm.model import Model
from vlm.vision.feature_cache import FeatureCache

BATCH_SIZE = 32
SORTED_TOGETHER = 2048  # questions that are tokenized at once and then sorted by length
BATCH_TOKENS = 16_384  # bounds the cache, which gives each prompt of a batch the room of the longest
FEATURE_BYTES = 1 << 30


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    special_tokens: tuple[str, ...] = ()  # read as tokens in questions, and kept in answers
    batch_size: int = BATCH_SIZE


class _Prompt(NamedTuple):
    key: str
    example: Example


def by_image(conversations: Mapping[str, Conversation]) -> list[list[str]]:
    """The keys, with those together whose conversations show the same images."""
    groups = defaultdict(list)
    for key, conversation in conversations.items():
        groups[tuple(image.key for image in conversation.images) or key].append(key)
    return list(groups.values())


def answer(
    model: Model, processor: Processor, conversations: Mapping[str, Conversation], decoding: Decoding
) -> Iterator[dict[str, Answer]]:
    """Yields greedy answers under their conversations' keys, a batch at a time and in no promised order."""
    for window in _windows(by_image(conversations)):
        groups, refused = [], {}
        for keys in window:
            group = []
            for key in keys:
                try:
                    group.append(_Prompt(key, _prompt(model, processor, conversations[key], decoding)))
                except RowError as error:
                    refused[key] = Answer(None, error=str(error))
            groups += [sorted(group, key=lambda prompt: len(prompt.example))] if group else []
        if refused:
            yield refused
        # Longest first, so that a lack of memory shows at once.
        groups.sort(key=lambda group: -len(group[-1].example))
        for prompts, size in _batches(groups, decoding.batch_size):
            model.feature_cache = FeatureCache(FEATURE_BYTES)  # for an image with more questions than a batch holds
            for start in range(0, len(prompts), size):
                yield _generate(model, processor, prompts[start : start + size], decoding)


def _prompt(model: Model, processor: Processor, conversation: Conversation, decoding: Decoding) -> Example:
    example = processor.prompt(conversation, special_tokens=decoding.special_tokens)
    limit = model.config.language.length_limit
    if limit is not None and len(example) > limit:
        raise RowError(f"the prompt has {len(example)} tokens, and this model takes at most {limit}")
    return example


def _windows(groups: Sequence[list[str]]) -> Iterator[list[list[str]]]:
    window: list[list[str]] = []
    count = 0
    for group in groups:
        window.append(group)
        count += len(group)
        if count >= SORTED_TOGETHER:
            yield window
            window, count = [], 0
    yield window


def _batches(longest_first: Sequence[list[_Prompt]], batch_size: int) -> Iterator[tuple[list[_Prompt], int]]:
    """Whole groups, and how many prompts may run at once. Only a single group is ever more than that."""
    batch: list[_Prompt] = []
    size = 0
    for group in longest_first:
        if batch and len(batch) + len(group) > size:
            yield batch, size
            batch = []
        if not batch:
            size = max(1, min(batch_size, BATCH_TOKENS // len(group[-1].example)))
        batch += group
    if batch:
        yield batch, size


def _generate(model: Model, processor: Processor, prompts: list[_Prompt], decoding: Decoding) -> dict[str, Answer]:
    most = decoding.max_new_tokens
    try:
        continuations = generate(model, processor, [each.example for each in prompts], max_new_tokens=most)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if len(prompts) == 1:
            raise RunError("The device has no memory for even one question. Lower --max-tiles.") from None
    else:
        return {
            prompt.key: Answer(processor.decode(tokens, keep=decoding.special_tokens).strip(), cut=len(tokens) == most)
            for prompt, tokens in zip(prompts, continuations, strict=True)
        }
    # Outside the handler, whose traceback holds the failed attempt's tensors.
    warn_once("A batch did not fit in memory and was halved. A lower --batch-size avoids the wasted attempts.")
    half = len(prompts) // 2
    first, second = (_generate(model, processor, part, decoding) for part in (prompts[:half], prompts[half:]))
    return first | second

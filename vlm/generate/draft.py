"""An answer in the making, and the choice of its next token."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from random import Random

import numpy as np
import torch
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Example
from vlm.data.processor import Processor
from vlm.errors import InputError, RunError
from vlm.generate.generator import Event, Request
from vlm.kernels.sampling import is_fused
from vlm.models.model import AnyModel

Choice = tuple[int, float, tuple[tuple[int, float], ...]]  # a token, its log-probability, and the likeliest
Meanwhile = Callable[[Tensor], None]


class Draft:
    def __init__(self, request: Request, model: AnyModel, processor: Processor) -> None:
        """Raises `InputError` for a prompt that the model cannot take."""
        language, length = model.config.language, len(request.prompt)
        limit = language.length_limit
        if length == 0:
            raise InputError("The prompt is empty. Give some text to continue.")
        if limit is not None and length > limit:
            raise InputError(f"The prompt has {length} tokens, and this model takes at most {limit}. Shorten it.")
        if request.max_new_tokens < 1:
            raise InputError(f"An answer needs at least one token, not {request.max_new_tokens}.")
        if fault := processor.id_fault(int(request.prompt.ids.max()), language.vocabulary):
            raise InputError(f"In the prompt, {fault}")
        self.request, self.tokens, self._random = request, list[int](), Random(request.sampling.seed)
        self.draw = self._random.random()  # for its next token
        self.is_plain = request.constraint is None and not (request.alternatives or request.sampling.is_truncated)
        self.room = request.max_new_tokens if limit is None else min(request.max_new_tokens, limit - length + 1)

    def __len__(self) -> int:
        return len(self.request.prompt) + len(self.tokens)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.draw = self._random.random()
        if self.request.constraint is not None:
            self.request.constraint.advance(token)

    def so_far(self) -> Example:
        prompt = self.request.prompt
        ids = np.concatenate([prompt.ids, np.array(self.tokens, dtype=prompt.ids.dtype)])
        return replace(prompt, ids=ids, targets=np.full_like(ids, IGNORE_INDEX))

    def failed(self, error: Exception) -> Event:
        return Event(self.request, None, "error", error=error)

    def out_of_memory(self) -> Event:
        sizes = f"{len(self.request.prompt):,} tokens and {len(self.tokens) + 1:,} for its answer"
        return self.failed(
            RunError(
                f"The device has no memory for even one question, of {sizes}. Lower --max-tiles or --max-new-tokens."
            )
        )


def advance(
    drafts: Sequence[Draft], logits: Tensor, stop_ids: Collection[int], meanwhile: Meanwhile | None = None
) -> list[Event]:
    """Gives each draft its next token, from its row of (B, vocabulary).

    Where the choice needs no host, `meanwhile` gets the tokens on the device before the host waits for them.
    """
    allowed, faults = _constrained(drafts, logits)
    is_plain = is_fused(logits) and all(draft.is_plain for draft in drafts)
    choices = _plain_choices(drafts, logits, meanwhile) if is_plain else _choices(drafts, logits, allowed)
    events = []
    for draft, (token, score, likeliest) in zip(drafts, choices, strict=True):
        request = draft.request
        if draft in faults:
            events.append(draft.failed(faults[draft]))
        elif token in stop_ids:
            events.append(Event(request, None, "stop", score, likeliest, stop_token=token))
        else:
            draft.add(token)
            events.append(
                Event(request, token, "length" if len(draft.tokens) == draft.room else None, score, likeliest)
            )
    return events


def _choices(drafts: Sequence[Draft], logits: Tensor, allowed: Tensor) -> Iterator[Choice]:
    tokens, scores = _choose(drafts, allowed), logits.log_softmax(dim=-1)
    most = min(max(draft.request.alternatives for draft in drafts), logits.shape[1])
    ids = torch.cat([tokens[:, None], scores.topk(most).indices], dim=1) if most else tokens[:, None]
    for draft, own, values in zip(drafts, ids.tolist(), scores.gather(1, ids).tolist(), strict=True):
        (token, score), *likeliest = zip(own, values, strict=True)
        yield token, score, tuple(likeliest[: draft.request.alternatives])


def _plain_choices(drafts: Sequence[Draft], logits: Tensor, meanwhile: Meanwhile | None) -> Iterator[Choice]:
    """The same, with one read of the logits and one wait for the GPU."""
    from vlm.kernels.sampling.fused import draw_and_score

    settings = torch.from_numpy(np.array([(draft.request.sampling.heat, draft.draw) for draft in drafts]))
    chosen = draw_and_score(logits, settings)
    on_host = chosen.to("cpu", non_blocking=True)
    copied = torch.cuda.current_stream(chosen.device).record_event() if chosen.is_cuda else None
    if meanwhile is not None:
        meanwhile(chosen[:, 0])
    if copied is not None:
        copied.synchronize()
    return ((int(token), score, ()) for token, score in on_host.tolist())


def _constrained(drafts: Sequence[Draft], logits: Tensor) -> tuple[Tensor, dict[Draft, InputError]]:
    """The logits of the tokens that are allowed, and the drafts that have none."""
    if all(draft.request.constraint is None for draft in drafts):
        return logits, {}
    allowed, faults = torch.ones(logits.shape, dtype=torch.bool), {}
    for row, draft in enumerate(drafts):
        try:
            if draft.request.constraint is not None:
                allowed[row] = draft.request.constraint.allowed(logits.shape[1])
        except InputError as error:
            faults[draft] = error
    return logits.where(allowed.to(logits.device), -torch.inf), faults


def _choose(drafts: Sequence[Draft], logits: Tensor) -> Tensor:
    alike = defaultdict(list)
    for row, draft in enumerate(drafts):
        alike[replace(draft.request.sampling, seed=None)].append(row)
    draws = torch.tensor([draft.draw for draft in drafts], dtype=torch.float64)
    if len(alike) == 1:
        return drafts[0].request.sampling.choose(logits, draws)
    tokens = torch.empty(len(drafts), dtype=torch.long, device=logits.device)
    for sampling, rows in alike.items():
        tokens[rows] = sampling.choose(logits[rows], draws[rows])
    return tokens

"""The generator of a model on transformers' modules, which runs their own `generate` on sorted batches."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from threading import Thread
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from vlm.console import warn_once
from vlm.data.processor import Processor
from vlm.errors import InputError, RunError
from vlm.generate.draft import Draft, advance
from vlm.generate.generator import HALVED, Event, Request
from vlm.kernels.allocator import is_out_of_memory
from vlm.models.stock.batches import Sample, StockCollator
from vlm.models.stock.model import FOR_ANY_LENGTH, StockModel
from vlm.models.stock.probe import Probe, difference, tiny_examples

PROMPT_TOKENS = 16_384  # of a batch with its padding, unless one prompt alone has more
BATCH_TOKENS = 65_536  # the same for answers that are under way, with the tokens that they will add
FEWEST_STEPS = 256  # after which, or after as many as it had before, a batch drops the rows that have ended

Choose = Callable[[Tensor], Tensor]  # from logits (B, vocabulary) to tokens (B,)


class StockGenerator:
    """No request joins a batch that runs. The oldest that waits starts the next, with those nearest to its length."""

    runs_ahead = False

    def __init__(self, model: StockModel, processor: Processor, batch_size: int) -> None:
        self._model, self._processor, self._decoder = model, processor, _Decoder(model, processor)
        self._seats = self._batch_size = batch_size
        self._waiting: list[Draft] = []
        self._running: dict[int, Draft] = {}  # by row
        self._call: _Call | None = None

    def submit(self, request: Request) -> None:
        self._waiting.append(Draft(request, self._model, self._processor))

    def cancel(self, request: Request) -> None:
        self._waiting = [each for each in self._waiting if each.request is not request]
        self._running = {row: each for row, each in self._running.items() if each.request is not request}
        if not self._running:
            self._end_batch()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def close(self) -> None:
        self._end_batch()
        self._waiting = []

    def step(self) -> list[Event]:
        events = [] if self._running or not self._waiting else self._start_batch()
        if (call := self._call) is None:
            return events
        if (logits := call.logits()) is None:
            return events + self._retreat()
        rows = list(self._running)
        advanced = advance(list(self._running.values()), logits[rows], self._processor.stop_ids)
        for row, event in zip(rows, advanced, strict=True):
            if event.end:
                del self._running[row]
            else:
                call.tokens[row] = self._running[row].tokens[-1]
        if not self._running or not call.steps_left:
            self._end_batch()
        return events + advanced

    def _start_batch(self) -> list[Event]:
        drafts, steps = self._next_batch()
        samples, failures = list[Sample](), []
        for draft in drafts:
            self._waiting.remove(draft)
            try:
                samples.append(self._decoder.collator.sample(draft.so_far()))
                self._running[len(samples) - 1] = draft
            except InputError as error:
                failures.append(draft.failed(error))
        self._call = _Call(self._decoder, samples, steps, self._processor.eos_id) if samples else None
        return failures

    def _next_batch(self) -> tuple[list[Draft], int]:
        oldest, *others = self._waiting
        steps = min(max(FEWEST_STEPS, len(oldest.tokens)), max(each.room - len(each.tokens) for each in self._waiting))
        batch = [oldest]
        for draft in sorted(others, key=lambda each: abs(len(each) - len(oldest)))[: self._batch_size - 1]:
            longest, count = max(len(draft), *map(len, batch)), len(batch) + 1
            fits = count * (longest + steps) <= BATCH_TOKENS if oldest.tokens else count * longest <= PROMPT_TOKENS
            if fits and longest + steps <= self._model.config.longest_batched and self._decoder.takes_batches():
                batch.append(draft)
        return batch, steps if len(batch) > 1 or others else oldest.room - len(oldest.tokens)

    def _end_batch(self) -> None:
        """Answers that have not ended will go on from the tokens that they have."""
        if self._call is not None:
            self._call.abandon()
        self._waiting[:0], self._running, self._call = self._running.values(), {}, None

    def _retreat(self) -> list[Event]:
        """From a batch that ran out of memory."""
        assert self._call is not None
        failures = []
        if (rows := len(self._call.tokens)) == 1:
            failures, self._batch_size = [self._running.pop(0).out_of_memory()], self._seats
        else:
            warn_once(HALVED)
            self._batch_size = rows // 2
        self._end_batch()
        return failures


class _Call:
    """`generate` only returns at its end. So it has a thread, which runs only while `logits` waits for it."""

    def __init__(self, decoder: "_Decoder", samples: Sequence[Sample], steps: int, filler: int) -> None:
        self.tokens, self.steps_left = [filler] * len(samples), steps  # what each row is given next
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._results: SimpleQueue[Tensor | BaseException | None] = SimpleQueue()
        self._is_abandoned = False
        self._thread = Thread(target=self._run, args=(decoder, samples, steps), name="generate", daemon=True)
        self._thread.start()

    def logits(self) -> Tensor | None:
        """(B, vocabulary), or None for a lack of memory."""
        self.steps_left -= 1
        self._go_on.put(True)
        if isinstance(result := self._results.get(), BaseException):
            raise result
        return result

    def abandon(self) -> None:
        self._go_on.put(False)
        self._thread.join()

    def _run(self, decoder: "_Decoder", samples: Sequence[Sample], steps: int) -> None:
        def choose(logits: Tensor) -> Tensor:
            if not self._is_abandoned:
                self._results.put(logits)
                self._is_abandoned = not self._go_on.get()
            return torch.tensor(self.tokens, device=logits.device)

        try:
            if self._go_on.get():
                decoder.generate(samples, steps, choose, lambda: self._is_abandoned)
            self._results.put(RunError(f"{decoder.name} stops generating by a rule of its own. Use another model."))
        except Exception as error:
            self._results.put(None if is_out_of_memory(error) else error)


class _Decoder:
    def __init__(self, model: StockModel, processor: Processor) -> None:
        self._model, self._processor, self._device = model, processor, model.head.weight.device
        self.name = model.skeleton.name
        model.place_buffers(self._device)
        self.collator = StockCollator(model.config, processor, model.dtype)
        self._probe = Probe(model, processor, self.collator, lambda batch: model(batch.to(self._device)))
        if model.head.form is None:  # it has never run
            self._probe.require_causal(self.collator.sample(tiny_examples(model, processor, with_images=False)[0]))

    def takes_batches(self) -> bool:
        """Whether prompts that are padded on the left get the logits that they get alone, in two steps."""
        model = self._model
        if model.takes_left_padding is None:
            try:
                samples = [self.collator.sample(each) for each in tiny_examples(model, self._processor)]
                self._probe.require_causal(samples[0])  # which measures its noise
                together, *alone = map(self._two_steps, [samples, *([each] for each in samples)])
                pairs = zip(together, torch.cat(alone), strict=True)
                model.takes_left_padding = all(difference(*pair) <= self._probe.tolerance for pair in pairs)
            except Exception as error:  # it takes no such batch
                if is_out_of_memory(error):
                    raise
                model.takes_left_padding = False
        return model.takes_left_padding

    @torch.no_grad()
    def generate(self, samples: Sequence[Sample], steps: int, choose: Choose, is_done: Callable[[], bool]) -> None:
        from transformers import GenerationConfig, GenerationMixin

        def force(_: Tensor, logits: Tensor) -> Tensor:
            return torch.full_like(logits, -torch.inf).scatter_(1, choose(logits)[:, None], 0)

        def stop(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return ids.new_full((len(ids),), is_done(), dtype=torch.bool)

        inputs = self.collator.rows(samples, max(len(each.example) for each in samples), "left")
        inputs = {key: each.to(self._device) if torch.is_tensor(each) else each for key, each in inputs.items()}
        stock = self._model.stock
        self._model.forget_positions()
        stock.generation_config = GenerationConfig()  # with no penalty or stop that the config brought along
        with sdpa_kernel(FOR_ANY_LENGTH), torch.cuda.device(self._device if self._device.type == "cuda" else -1):
            GenerationMixin.generate(  # a model's own may drop the logits processor
                stock,
                **inputs,
                max_new_tokens=steps,
                do_sample=False,
                use_cache=True,
                pad_token_id=self._processor.eos_id,
                logits_processor=[force],
                stopping_criteria=[stop],
            )

    def _two_steps(self, samples: Sequence[Sample]) -> Tensor:
        """(B, 2, vocabulary), with the same token between the steps whatever the logits."""
        seen = []

        def record(logits: Tensor) -> Tensor:
            seen.append(logits.clone())
            return torch.full((len(logits),), self._processor.eos_id, device=logits.device)

        self.generate(samples, 2, record, lambda: False)
        return torch.stack(seen, dim=1)

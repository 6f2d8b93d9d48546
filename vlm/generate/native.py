"""The generator of a native model: requests join and leave a running batch."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from vlm.batch import ImageSource
from vlm.console import warn_once
from vlm.data.processor import Processor
from vlm.data.workers import cores
from vlm.errors import InputError
from vlm.generate.draft import Draft, advance
from vlm.generate.generator import HALVED, Event, Request
from vlm.generate.pages import Pages, Prefix, marks_of
from vlm.generate.runner import IDLE, Prompt, Runner, Token
from vlm.kernels.allocator import gpu_memory, is_out_of_memory, upload
from vlm.models.model import Model

PASS_TOKENS = {"cpu": 4096, "cuda": 16_384}  # of the prompts that start together, unless one alone has more
CPU_CACHE_BYTES = 4 << 30  # a GPU's cache may take half of its free memory
GPU_DECODERS = 8  # threads of one core each. More would keep Python's lock from the one that feeds the GPU
HEADROOM = 16  # pages for each running sequence, without which no other starts
EXPECTED_PAGES = 1024  # for each sequence. A cache that grows needs new graphs, so a GPU takes these at once
CACHED_COST = 1 / 8  # of a prompt's token that only attention reads


class _Sequence(Draft):
    def __init__(self, request: Request, model: Model, processor: Processor) -> None:
        super().__init__(request, model, processor)
        self.marks = marks_of(request.prompt)
        self.images = {int(self.marks[slot.positions[0]]): slot.source for slot in request.prompt.images}  # by mark
        self.last_position = int(request.prompt.places().max())  # of the prompt
        self.pages: list[int] = []
        self.prefix, self.seat = Prefix(self.marks, self.pages, self.images), 0

    def all_marks(self) -> np.ndarray:
        return np.concatenate([self.marks, np.array(self.tokens, np.int64)])

    def token_on(self, page: int) -> Token:
        """Gives its newest token a page. One that the host has not seen yet has the id 0."""
        self.pages.append(page)
        count = len(self.pages) - len(self.marks)
        token = self.tokens[-1] if count == len(self.tokens) else 0
        return token, self.last_position + count, page, self.seat, len(self.pages)


class NativeGenerator:
    """When the cache is full, the youngest sequence gives way. Later it goes on from the tokens that it has."""

    def __init__(self, model: Model, processor: Processor, batch_size: int, cache_tokens: int | None = None) -> None:
        self._model, self._processor, self._cache_tokens = model, processor, cache_tokens
        self._seats = self._batch_size = batch_size
        self._shares = model.config.language.is_all_attention  # a recurrence keeps no state from inside a sequence
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        self._events: list[Event] = []
        self._pixels: dict[int, Future[Tensor]] = {}  # by mark
        self._start_afresh()
        self.runs_ahead = self._runner.device.type == "cuda"
        self._decoders = (
            ThreadPoolExecutor(min(cores(), GPU_DECODERS), "decode", torch.set_num_threads, (1,))
            if self.runs_ahead
            else ThreadPoolExecutor(cores(), "decode")
        )

    def submit(self, request: Request) -> None:
        self._waiting.append(_Sequence(request, self._model, self._processor))
        if self.runs_ahead and request.prompt.images:
            self._decode_images_ahead()

    def cancel(self, request: Request) -> None:
        self._waiting = deque(each for each in self._waiting if each.request is not request)
        self._events = [each for each in self._events if each.request is not request]
        self._leave([each.request is request for each in self._running])

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def close(self) -> None:
        self._decoders.shutdown(cancel_futures=True)
        self._waiting, self._running, self._pixels = deque(), [], {}
        self._start_afresh()

    @torch.no_grad()
    def step(self) -> list[Event]:
        try:
            self._advance()
        except BaseException as error:
            # An interrupt too leaves pages half written, which no later request may find.
            failed, self._running = self._running, []
            self._waiting.extendleft(reversed(failed))
            if not (isinstance(error, Exception) and is_out_of_memory(error) and failed):
                self._start_afresh()
                raise
            self._retreat(len(failed))
        events, self._events = self._events, []
        return events

    def _start_afresh(self) -> None:
        self._runner, self._seen = Runner(self._model, self._batch_size), set[int]()
        self._pass_tokens = PASS_TOKENS["cuda" if self._runner.device.type == "cuda" else "cpu"]
        self._pages = Pages(self._cache_tokens or self._pass_tokens)
        self._logits: Tensor | None = None  # a row for each that runs, if its pass has been started

    def _advance(self) -> None:
        if self._logits is None:
            self._start_pass()
        logits, self._logits = self._logits, None
        if logits is not None:
            meanwhile = self._decode_early if self.runs_ahead else None
            events = advance(self._running, logits, self._processor.stop_ids, meanwhile)
            self._leave([event.end is not None for event in events])
            self._events += events
        if self.runs_ahead:
            self._start_pass()

    def _start_pass(self) -> None:
        parts = self._decode() if self._logits is None else self._logits, self._prefill()
        logits = [each for each in parts if each is not None]
        self._logits = torch.cat(logits) if len(logits) > 1 else next(iter(logits), None)

    def _leave(self, leaves: list[bool]) -> None:
        """For each that runs."""
        if not any(leaves):
            return
        for sequence in list(compress(self._running, leaves)):
            self._unseat(sequence)
        if self._logits is not None:
            rows = upload(torch.from_numpy(np.flatnonzero(np.logical_not(leaves))), self._logits.device)
            self._logits = self._logits.index_select(0, rows) if self._running else None

    def _decode(self) -> Tensor | None:
        while not self._pages.make_room(len(self._running), beyond_limit=len(self._running) == 1):
            self._waiting.appendleft(self._running[-1])
            self._unseat(self._running[-1])
        return self._step([True] * len(self._running)) if self._running else None

    def _decode_early(self, ids: Tensor) -> None:
        """Before the host knows these tokens. A sequence that one of them stops runs a step in vain."""
        goes_on = [len(each.tokens) + 1 < each.room for each in self._running]
        if any(goes_on) and self._pages.make_room(sum(goes_on)):
            self._logits = self._step(goes_on, ids)

    def _step(self, goes_on: list[bool], ids: Tensor | None = None) -> Tensor:
        pages = iter(self._pages.take(sum(goes_on)))
        tokens = [each.token_on(next(pages)) if on else IDLE for each, on in zip(self._running, goes_on, strict=True)]
        self._runner.reserve(len(self._pages), max(len(each.pages) for each in self._running))
        return self._runner.step(tokens, ids)

    def _prefill(self) -> Tensor | None:
        self._decode_images_ahead()
        # A pass costs as much as several steps, so a long queue starts in company.
        if self._batch_size - len(self._running) < min(len(self._waiting), self._batch_size // 8):
            return None
        prompts, pixels, room = list[Prompt](), dict[str, Tensor](), float(self._pass_tokens)
        while self._waiting and len(self._running) < self._batch_size:
            sequence = self._waiting[0]
            shared = self._shared_pages(sequence)
            room -= len(sequence) - len(shared) * (1 - CACHED_COST)
            if prompts and room < 0:
                break
            try:
                pixels |= self._images_from(sequence, len(shared))
            except InputError as error:
                self._events.append(self._waiting.popleft().failed(error))
                continue
            if not self._seat(sequence, shared):
                break
            prompts.append(Prompt(sequence.so_far(), len(shared), sequence.pages, sequence.seat))
        if not prompts:
            return None
        self._runner.reserve(len(self._pages), max(len(each.pages) for each in prompts))
        is_first = not self._runner.cache.bytes_per_page
        logits = self._runner.prefill(prompts, lambda source: pixels[source.key])
        if is_first:  # only now is a page's size known
            self._pages.limit = self._cache_tokens or self._cache_bytes() // max(self._runner.cache.bytes_per_page, 1)
        if self._runner.uses_graphs:
            is_crowded = len(self) > self._batch_size // 8  # then more are likely to come
            self._pages.expect(EXPECTED_PAGES * (self._batch_size if is_crowded else len(self)))
        return logits

    def _shared_pages(self, sequence: _Sequence) -> list[int]:
        """They end before its last token, which must give the logits, and never inside an image."""
        if not self._shares:
            return []
        pages = self._pages.longest_match(sequence.all_marks()[:-1], [each.prefix for each in self._running])
        images = sequence.request.prompt.images
        return pages[: min([len(pages), *(slot.positions[0] for slot in images if slot.positions[-1] >= len(pages))])]

    def _seat(self, sequence: _Sequence, shared: list[int]) -> bool:
        """Starts the first that waits, if its tokens fit."""
        self._pages.share(shared)  # before making room frees them
        own = len(sequence) - len(shared)
        if not self._pages.make_room(own + HEADROOM * len(self._running), beyond_limit=not self._running):
            self._pages.release(shared)
            return False
        sequence.pages[:] = shared + self._pages.take(own)
        sequence.seat = min(set(range(1, len(self._running) + 2)) - {each.seat for each in self._running})
        self._running.append(self._waiting.popleft())
        return True

    def _unseat(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        if self._shares:
            self._pages.keep(
                Prefix(sequence.all_marks()[: len(sequence.pages)], [*sequence.pages], set(sequence.images))
            )
        else:
            self._pages.release(sequence.pages)

    def _decode_images_ahead(self) -> None:
        """Those of the next two passes, in threads, unless their tokens are likely to be in the cache."""
        wanted, room = dict[int, ImageSource](), 2 * self._pass_tokens
        for sequence in self._waiting:
            wanted |= sequence.images
            if (room := room - len(sequence)) < 0:
                break
        self._pixels = {mark: each for mark, each in self._pixels.items() if mark in wanted}
        for mark in (each for each in wanted if each not in self._seen):
            if not self._shares or not (self._pages.holds(mark) or any(mark in each.images for each in self._running)):
                self._pixels[mark] = self._decoders.submit(self._decode_image, wanted[mark])
        self._seen = set(wanted)

    def _decode_image(self, source: ImageSource) -> Tensor:
        """Only a copy from pinned memory lets the host run ahead of a GPU."""
        pixels = self._processor.pixels(source)
        return pixels.pin_memory() if self._runner.device.type == "cuda" else pixels

    def _images_from(self, sequence: _Sequence, start: int) -> dict[str, Tensor]:
        slots = [slot for slot in sequence.request.prompt.images if slot.positions[0] >= start]
        marks = [int(sequence.marks[slot.positions[0]]) for slot in slots]
        for mark, slot in zip(marks, slots, strict=True):
            if mark not in self._pixels:
                self._pixels[mark] = self._decoders.submit(self._decode_image, slot.source)
        return {slot.source.key: self._pixels[mark].result() for mark, slot in zip(marks, slots, strict=True)}

    def _retreat(self, count: int) -> None:
        """From a pass over so many sequences, which ran out of memory."""
        if count == 1:
            self._events.append(self._waiting.popleft().out_of_memory())
            self._batch_size = self._seats
        else:
            warn_once(HALVED)
            self._batch_size = count // 2
        self._start_afresh()

    def _cache_bytes(self) -> int:
        if (device := self._runner.device).type != "cuda":
            return CPU_CACHE_BYTES
        return int(gpu_memory(device) - torch.cuda.memory_allocated(device)) // 2

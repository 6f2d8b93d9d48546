"""Finds out on a few tiny samples what a model with its real weights, on its real device, can be trusted with."""

import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map

from vlm.batch import IGNORE_INDEX, Arrangement, Batch, Example, ImageSource
from vlm.console import log
from vlm.data.conversation import Conversation, Turn
from vlm.data.loader import Packing
from vlm.data.processor import Processor
from vlm.data.processor.tokenizer import first_line
from vlm.errors import InputError, RowError
from vlm.kernels.allocator import is_out_of_memory
from vlm.models.stock.batches import Sample, StockCollator
from vlm.models.stock.model import StockModel
from vlm.parallel.world import World

# Relative differences that are put down to rounding.
SAME_KERNELS = 1e-5
ROUNDING = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 5e-3}
NOISES = 1.5  # or so many times what the model makes of an error in its inputs' last bit
FILLER, SHORT_ROW = 64, 4096  # tokens
QUESTIONS = [([(96, 64)], "What?"), ([(64, 120), (80, 80)], "Which one is it?"), ([], "Count on.")]
ANSWER = "one two three four five six"


class NotFiniteError(InputError):
    """Which in fp16 need not be the model's fault."""


class Probe:
    """`run` sends a batch through the model, by way of whatever engine holds its weights."""

    def __init__(
        self, model: StockModel, processor: Processor, collator: StockCollator, run: Callable[[Batch], object]
    ) -> None:
        self._model, self._processor, self._collator, self._run = model, processor, collator, run
        self._other_token = processor.encode_text(["x"])[0][-1]
        self._noise = 0.0
        self._blocks_run: set[int] = set()  # in one pass

    @property
    def tolerance(self) -> float:
        return max(ROUNDING[self._model.dtype], NOISES * self._noise)

    def best_arrangement(self, may_pack: bool, packing: Packing, world: World) -> Arrangement:
        """The fastest that gives every sample what it gets alone. It refuses a model that is not causal."""
        alone: dict[int, Tensor] = {}
        samples = [self._collator.sample(each) for each in tiny_examples(self._model, self._processor)]
        for index, sample in enumerate(samples):
            try:
                alone[index] = self.require_causal(sample)
            except InputError as fault:
                if not index or (isinstance(fault, NotFiniteError) and self._model.dtype == torch.float16):
                    raise
        samples, wanted = [samples[index] for index in alone], list(alone.values())
        arrangements: list[Arrangement] = ["packed", "padded"] if may_pack and self._model.can_pack else ["padded"]
        if world.dp > 1 and len(self._blocks_run) > 1:
            raise InputError(
                f"{self._model.skeleton.name} skips blocks for some samples, so ranks would wait for each other. "
                "Train it on one rank, with parallel.dp=1."
            )
        holding = (each for each in arrangements if all(world.gather(self._holds(each, samples, wanted, packing))))
        return next(holding, "single")

    def require_causal(self, sample: Sample) -> Tensor:
        """Returns the sample's hidden states, as transformers computes them."""
        name, ids = self._model.skeleton.name, sample.example.ids
        # From the middle of the answer on.
        start = len(ids) - len(self._processor.encode_text([ANSWER])[0]) // 2 - 1
        try:
            (hidden,), (other,) = (self._hidden([each], "single") for each in (sample, self._altered(sample, start)))
        except InputError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"{name} fails on a sample of its own processor: {first_line(error)} Use another model."
            ) from error
        if not hidden.isfinite().all():
            raise NotFiniteError(
                f"{name} computes values that are not finite. Check its weights, or set train.precision=fp32."
            )
        if self._model.dtype != torch.float32:
            self._noise = max(self._noise, difference(self._jittered(sample), hidden))
        blocks = set(self._model.skeleton.blocks.modules())
        # The two runs round alike, unless later tokens change how many each expert gets.
        has_experts = any(
            "expert" in path or len(each.spec.shape) > 2
            for path, each in self._model.declarations.items()
            if each.layer in blocks
        )
        if difference(other[start - 1], hidden[start - 1]) > (
            self.tolerance if has_experts else ROUNDING[torch.float32]
        ):
            raise InputError(
                f"{name} is not causal: an answer sees its own future, so it would learn nothing. Use another model."
            )
        return hidden

    def _holds(self, arrangement: Arrangement, samples: list[Sample], wanted: list[Tensor], packing: Packing) -> bool:
        samples, wanted = [*samples, samples[0]], [*wanted, wanted[0]]
        multiple, lead = packing.multiple, []
        if (
            arrangement == "packed"
        ):  # the samples go to the far end of a full row, in case a model counts from its start
            room = packing.token_budget - sum(len(each.example) for each in samples)
            lead = [self._collator.filler(FILLER)] * (room // FILLER if room > SHORT_ROW else 0)
        try:
            together = self._hidden([*lead, *samples], arrangement, multiple)[len(lead) :]
            error = max(difference(*pair) for pair in zip(together, wanted, strict=True))
            is_close = error <= self.tolerance
            if arrangement != "packed":
                return is_close
            # In bf16 a leak can hide in the rounding, but not when only the neighbours' words change.
            *before, last = samples
            altered = [self._altered(each, len(each.example) - 4) for each in before]
            leak = difference(self._hidden([*lead, *altered, last], arrangement, multiple)[-1], together[-1])
            if leak > SAME_KERNELS or not is_close:
                log.info(f"Packed samples are off by {error:.1e}, and their neighbours move them by {leak:.1e}.")
            return is_close and leak <= SAME_KERNELS
        except Exception as fault:
            if is_out_of_memory(fault):
                raise
            log.info(f"The model takes no {arrangement} samples: {first_line(fault)}")
            return False

    def _jittered(self, sample: Sample) -> Tensor:
        """The hidden states when embeddings and pixels are off by a rounding error."""

        def jitter(x: Any) -> Any:
            if not (torch.is_tensor(x) and x.dtype == self._model.dtype):
                return x
            signs = torch.arange(x.shape[-1], device=x.device) % 3 - 1
            return (x * (1 + signs * torch.finfo(x.dtype).eps / 2)).to(x.dtype)

        with self._model.skeleton.embedding.register_forward_hook(lambda _module, _ids, output: jitter(output)):
            return self._hidden([replace(sample, others=tree_map(jitter, sample.others))], "single")[0]

    def _altered(self, sample: Sample, start: int) -> Sample:
        ids = sample.example.ids.copy()
        ids[start:] = self._other_token
        return replace(sample, example=replace(sample.example, ids=ids))

    def _hidden(self, samples: Sequence[Sample], arrangement: Arrangement, multiple: int = 1) -> Sequence[Tensor]:
        """Each sample's, at its targets."""
        seen: list[Tensor] = []
        model, lengths = self._model, [int((each.example.targets != IGNORE_INDEX).sum()) for each in samples]
        model.arrange(arrangement)
        model.watch, before = seen.append, model.blocks_run
        try:
            with torch.compiler.set_stance("force_eager"):
                self._run(self._collator.batch(samples, arrangement, multiple))
        finally:
            model.watch = None
        self._blocks_run.add(model.blocks_run - before)
        return seen[0][: sum(lengths)].float().split(lengths)


def tiny_examples(model: StockModel, processor: Processor, with_images: bool = True) -> list[Example]:
    """With one image, two and none, as far as the model takes them. Every token is a target."""
    random, examples, fault = np.random.default_rng(0), [], ""
    for sizes, question in QUESTIONS:
        images = [_noise(size, random) for size in sizes if model.config.has_tower and with_images]
        try:
            turns = Turn("user", (*images, question)), Turn("assistant", (ANSWER,))
            example = processor.encode(Conversation(turns), model.config.language.length_limit)
        except RowError as error:
            fault = fault or str(error)
            continue
        examples.append(replace(example, targets=np.zeros_like(example.ids)))
    if not examples:
        raise InputError(f"{model.skeleton.name} takes not even a short question: {fault}")
    return examples


def difference(got: Tensor, wanted: Tensor) -> float:
    """Relative to the size of what is wanted."""
    return float(((got - wanted).norm() / wanted.norm()).detach().nan_to_num(torch.inf))


def _noise(size: tuple[int, int], random: np.random.Generator) -> ImageSource:
    Image.fromarray(random.integers(0, 256, (*size, 3), dtype=np.uint8)).save(file := io.BytesIO(), "PNG")
    return ImageSource(file.getvalue())

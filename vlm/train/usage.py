"""How much of its device a run uses: the memory, and the share of a GPU's peak rate."""

import math
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from vlm.data.loader import Step
from vlm.models.model import AnyModel
from vlm.models.stock.model import StockModel
from vlm.nn.experts import active_share
from vlm.nn.parameters import Declared, declared
from vlm.parallel.tensor import TensorParallel
from vlm.parallel.world import device_name
from vlm.train.hardware import peak_rate
from vlm.train.trainer import Trainer


class Usage:
    """Follows a trainer, which sets its model up anew if it has to leave fp16."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._counters = trainer, WeakKeyDictionary[AnyModel, FlopCounter]()

    @property
    def counter(self) -> "FlopCounter":
        if (model := self._trainer.model) not in self._counters:
            self._counters[model] = FlopCounter(model, self._trainer.world.tp)
        return self._counters[model]

    def describe(self, flops_per_second: float) -> str:
        trainer, precision = self._trainer, self._trainer.job.recipe.train.precision
        has_left_fp16 = precision == "fp16" and trainer.engine.loss_scale is None
        return describe_usage(trainer.world.device, "fp32" if has_left_fp16 else precision, flops_per_second)


class FlopCounter:
    """Counts the products with weights that this rank's blocks and head compute in a step.

    What a shared prefix or a cached image saves is not counted, nor is recomputation.
    """

    def __init__(self, model: AnyModel, tp: TensorParallel) -> None:
        self.flops, decoder, blocks = 0.0, model.config.language, model.decoder_blocks()
        weights = declared(model).values()

        def sizes(block: nn.Module) -> tuple[float, float]:
            """Of all its matrices, and of those that train."""
            layers = set(block.modules())
            own = [
                (_size(each, model, tp), each.tensor) for each in weights if each.layer in layers and _is_matrix(each)
            ]
            return sum(size for size, _ in own), sum(size for size, tensor in own if tensor.requires_grad)

        if isinstance(model, StockModel):
            watched, self._token = {*blocks, *model.skeleton.tower_blocks}, 0.0
        else:  # a replayed block runs no hook, but each of our decoder's takes every token
            watched = set(model.blocks()) - set(blocks)
            self._token = sum(4 * size + 2 * trained for size, trained in map(sizes, blocks)) / model.language.cp.size
        for block in watched:
            block.register_forward_pre_hook(partial(self._count, *sizes(block)), with_kwargs=True)
        self._head = 0.0
        if model.stage.last:
            head = model.head if isinstance(model, StockModel) else model.language.output
            ranks = 1 if isinstance(model, StockModel) else tp.size * model.language.cp.size
            self._head = 2 * (2 + head.weight.requires_grad) * decoder.vocabulary * decoder.width / ranks

    def start(self, step: Step) -> None:
        self.flops = sum(self._token * len(batch.ids) + self._head * len(batch.rows) for batch in step.batches)

    def _count(self, size: float, trained: float, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        has_backward = torch.is_grad_enabled() and (x.requires_grad or trained > 0)
        self.flops += 2 * math.prod(x.shape[:-1]) * (size + has_backward * (size + trained))


def _is_matrix(weight: Declared) -> bool:
    return len(weight.spec.shape) > 1 or weight.spec.packs > 0


def _size(matrix: Declared, model: AnyModel, tp: TensorParallel) -> float:
    """The entries that one token meets on this rank. Experts are stacked, and it meets only the chosen ones."""
    shape, text = matrix.spec.shape, model.config.theirs.get_text_config() if isinstance(model, StockModel) else None
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0
    is_experts = chosen and len(shape) == 3 and shape[1] > 1
    size = chosen * math.prod(shape[1:]) if is_experts else matrix.spec.count * active_share(matrix.layer)
    return size / (1 if matrix.spec.split is None else tp.size)


def describe_usage(device: torch.device, precision: str, flops_per_second: float) -> str:
    """A GPU's most allocated memory so far, or this process's resident memory."""
    if device.type != "cuda":
        return f"{psutil.Process().memory_info().rss / 2**30:.1f} GiB"
    peak = peak_rate(device_name(device), precision)
    rate = f"{flops_per_second / peak:.0%} of peak" if peak else f"{flops_per_second / 1e12:.1f} TFLOP/s"
    return f"{torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB  {rate}"

"""How much of its device a run uses: the memory, and the share of a GPU's peak rate."""

import math
import re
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
from vlm.train.trainer import Trainer

# Dense 16-bit TFLOP/s with sums in fp32, by the words in a GPU's name. The first that fits counts.
PEAK_RATES = {
    **{"GB200": 2500, "B200": 2250, "H200 NVL": 835, "G?H200": 989, "H100 NVL": 835, "H100 PCIe": 756, "H100": 989},
    **{"A100": 312, "A40": 150, "A10": 125, "L40S": 362, "L40": 181, "L4": 121, "V100-SXM2": 125, "T4": 65},
    **{"RTX A6000": 155, "RTX 5090$": 210, "RTX 4090$": 165, "RTX 3090$": 71, "MI300X": 1307},
}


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

    Blocks are watched, so what a shared prefix or a cached image saves is not counted, nor is recomputation.
    """

    def __init__(self, model: AnyModel, tp: TensorParallel) -> None:
        self.flops, decoder = 0.0, model.config.language
        weights, blocks = declared(model), model.decoder_blocks()
        towers = model.skeleton.tower_blocks if isinstance(model, StockModel) else set(model.blocks()) - set(blocks)
        for block in (*blocks, *towers):
            layers = set(block.modules())
            matrices = [each for each in weights.values() if each.layer in layers and _is_matrix(each)]
            # Under sequence parallelism a block is given a share of the tokens, and computes on them all.
            rows = tp.size if tp.sequence and block in blocks else 1
            sizes = [(rows * _size(each, model, tp), each.tensor.requires_grad) for each in matrices]
            count = partial(self._count, sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains))
            block.register_forward_pre_hook(count, with_kwargs=True)
        self._head = 0.0
        if model.stage.last:
            head = model.head if isinstance(model, StockModel) else model.language.output
            ranks = 1 if isinstance(model, StockModel) else tp.size * model.language.cp.size
            self._head = 2 * (2 + head.weight.requires_grad) * decoder.vocabulary * decoder.width / ranks

    def start(self, step: Step) -> None:
        self.flops = self._head * sum(len(batch.rows) for batch in step.batches)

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


def peak_rate(gpu: str, precision: str) -> float | None:
    """In FLOP/s, if it is known."""
    rate = next((rate for words, rate in PEAK_RATES.items() if re.search(rf"\b{words}\b", gpu)), None)
    if rate is None or precision == "fp32" or re.search("MIG|Laptop", gpu):
        return None
    return rate * 1e12 * (2 if precision == "fp8" else 1)


def describe_usage(device: torch.device, precision: str, flops_per_second: float) -> str:
    """A GPU's most allocated memory so far, or this process's resident memory."""
    if device.type != "cuda":
        return f"{psutil.Process().memory_info().rss / 2**30:.1f} GiB"
    peak = peak_rate(device_name(device), precision)
    rate = f"{flops_per_second / peak:.0%} of peak" if peak else f"{flops_per_second / 1e12:.1f} TFLOP/s"
    return f"{torch.cuda.max_memory_allocated(device) / 2**30:.1f} GiB  {rate}"

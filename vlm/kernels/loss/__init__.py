"""The head and the cross-entropy in one, over a vocabulary shard, with never more than a chunk of logits."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vlm.batch import IGNORE_INDEX
from vlm.kernels.linear import matmul
from vlm.kernels.loss import reference
from vlm.kernels.support import use_triton

# Every chunk reads the whole head and adds to its whole gradient, so chunks are as large as memory comfortably allows.
LOGITS_IN_A_CHUNK = {"cpu": 2**25, "cuda": 2**29}


@dataclass(frozen=True)
class _Shard:
    first_id: int
    columns: int
    vocabulary: int
    group: dist.ProcessGroup | None

    @property
    def ranks(self) -> int:
        return 1 if self.group is None else self.group.size()


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    first_id: int,
    columns: int,
    vocabulary: int,
    group: dist.ProcessGroup | None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The fp32 sum of the losses of hidden (R, d) against targets (R,), the same on every rank of `group`.

    The first `columns` rows of weight (V, d) are the tokens from `first_id` on, and the rest is padding.
    The gradient of `hidden` is this rank's part, which the caller sums over the group.
    """
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    shard = _Shard(first_id, columns, vocabulary, group)
    return _LinearCrossEntropy.apply(hidden, weight, targets, shard, label_smoothing)


class _LinearCrossEntropy(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, shard: _Shard, smoothing: float) -> Tensor:
        passes = _passes(hidden)
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        hidden_grad = hidden.new_empty(hidden.shape) if wants_hidden else None
        weight_grad = None
        total = hidden.new_zeros((), dtype=torch.float32)
        on_target, spread = 1 - smoothing, smoothing / shard.vocabulary
        counted, local_targets = targets != IGNORE_INDEX, targets - shard.first_id

        for rows in _chunks(hidden, shard):
            logits = matmul(hidden[rows], weight.T)
            lse, chosen, summed = _over_ranks(passes.statistics(logits, local_targets[rows], shard.columns), shard)
            total += (lse - on_target * chosen - spread * summed).where(counted[rows], 0.0).sum()
            if wants_hidden or wants_weight:
                lse = lse.where(counted[rows], torch.inf)
                passes.to_gradient(logits, local_targets[rows], shard.columns, lse, on_target, spread)
            if hidden_grad is not None:
                hidden_grad[rows] = matmul(logits, weight)
            if wants_weight:
                weight_grad = _add_product(weight_grad, logits.T, hidden[rows])
            del logits  # before the next chunk's are allocated

        if wants_weight and weight_grad is None:
            weight_grad = torch.zeros_like(weight)
        ctx.gradients = hidden_grad, weight_grad
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so a second backward pass must fail
        for gradient in gradients:
            if gradient is not None:
                _passes(gradient).multiply(gradient, scale)
        return *gradients, None, None, None


def _passes(hidden: Tensor) -> ModuleType:
    if not use_triton("the loss", hidden.device, hidden.dtype):
        return reference
    from vlm.kernels.loss import fused

    return fused


def _chunks(hidden: Tensor, shard: _Shard) -> list[slice]:
    """Nearly equal runs of rows, which are the same on every rank."""
    logits = len(hidden) * shard.vocabulary // shard.ranks
    count = max(1, -(-logits // LOGITS_IN_A_CHUNK["cuda" if hidden.is_cuda else "cpu"]))
    size = 128 * max(1, -(-len(hidden) // (128 * count)))
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def _over_ranks(statistics: Tensor, shard: _Shard) -> tuple[Tensor, ...]:
    """Turns each shard's statistics (3, R) into the whole vocabulary's, with one collective."""
    if shard.ranks == 1:
        return statistics.unbind()
    gathered = [torch.empty_like(statistics) for _ in range(shard.ranks)]
    dist.all_gather(gathered, statistics, group=shard.group)
    lse, chosen, summed = torch.stack(gathered, dim=1)
    return lse.logsumexp(0), chosen.sum(0), summed.sum(0)


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if total is None:
        return matmul(a, b)
    return total.addmm_(a, b) if total.is_cuda else total.add_(matmul(a, b))

"""The head and the cross-entropy in one, over a vocabulary shard, with never more than a chunk of logits."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vlm.batch import IGNORE_INDEX
from vlm.kernels.gemm import exponentials, takes_weight
from vlm.kernels.linear import matmul
from vlm.kernels.loss import reference
from vlm.kernels.loss.gradients import Gradients, InFloat8, SummedInPlace
from vlm.kernels.support import use_triton

# Every chunk reads the whole head and adds to its whole gradient, so chunks are as large as memory comfortably allows.
LOGITS_IN_A_CHUNK = {"cpu": 2**25, "cuda": 2**29}
FLOAT16_GAIN = 1024.0  # on the logits' gradient, whose small entries fp16 would lose


@dataclass(frozen=True)
class _Shard:
    first_id: int
    columns: int
    vocabulary: int
    group: dist.ProcessGroup | None
    cap: float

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
    cap: float = 0.0,
    float8: bool = False,
    sums_in_place: bool = False,
) -> Tensor:
    """The fp32 sum of the losses of hidden (R, d) against targets (R,), the same on every rank of `group`.

    The first `columns` rows of weight (V, d) are the tokens from `first_id` on, and the rest is padding.
    The gradient of `hidden` is this rank's part, which the caller sums over the group. `float8` is for the
    gradients' products, and `sums_in_place` lets the weight's be summed as `project` does. With a `cap`, a
    logit z becomes cap * tanh(z / cap).
    """
    if not torch.is_grad_enabled():
        hidden, weight = hidden.detach(), weight.detach()
    shard = _Shard(first_id, columns, vocabulary, group, cap)
    if weight.dtype == torch.float16:
        return _InFloat16.apply(hidden, weight, targets, shard, label_smoothing)
    kind = Gradients
    if float8 and len(hidden):
        kind = InFloat8
    elif sums_in_place and weight.requires_grad and len(_chunks(hidden, shard)) == 1:
        kind = SummedInPlace
    return _LinearCrossEntropy.apply(hidden, weight, targets, shard, label_smoothing, kind)


def linear_log_probabilities(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    first_id: int,
    columns: int,
    vocabulary: int,
    group: dist.ProcessGroup | None,
    cap: float = 0.0,
) -> Tensor:
    """(R,) in fp32, and 0 for an ignored target. The arguments are those of `linear_cross_entropy`."""
    return _LogProbabilities.apply(hidden, weight, targets, _Shard(first_id, columns, vocabulary, group, cap))


class _LogProbabilities(torch.autograd.Function):
    """What each row weighs is known only in the backward pass, which computes the logits again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, shard: _Shard) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.shard = shard
        losses = [_from_logits(hidden[rows], weight, targets[rows], shard, 0, 0)[0] for rows in _chunks(hidden, shard)]
        return -torch.cat(losses).where(targets != IGNORE_INDEX, 0.0)

    @staticmethod
    def backward(ctx: Any, shares: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, targets), shard = ctx.saved_tensors, ctx.shard
        gradients, gain = Gradients(hidden, weight), FLOAT16_GAIN if weight.dtype == torch.float16 else 1.0
        for rows in _chunks(hidden, shard):
            grad = _from_logits(hidden[rows], weight, targets[rows], shard, 0, gain)[1]
            gradients.add(rows, grad, -shares[rows] / gain)
        return gradients.for_hidden, gradients.for_weight, None, None


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        shard: _Shard,
        smoothing: float,
        kind: type[Gradients],
    ) -> Tensor:
        ctx.gradients = gradients = kind(hidden, weight) if any(ctx.needs_input_grad) else None
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows in _chunks(hidden, shard):
            if gradients and shard.ranks == 1 and not (smoothing or shard.cap) and takes_weight(weight):
                losses, *grad = _from_exponentials(hidden[rows], weight, targets[rows], shard.columns)
            else:
                losses, *grad = _from_logits(
                    hidden[rows], weight, targets[rows], shard, smoothing, float(bool(gradients))
                )
            total += losses.where(targets[rows] != IGNORE_INDEX, 0.0).sum()
            if gradients:
                gradients.add(rows, *grad)
            del grad  # before the next chunk's is allocated
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so a second backward pass must fail
        return *gradients.scaled(scale, _passes(gradients.hidden).multiply), None, None, None, None


class _InFloat16(torch.autograd.Function):
    """Gradients have to be scaled before fp16 holds them. So they wait for the backward pass, and new logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, shard: _Shard, smoothing: float) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.settings = shard, smoothing
        return _LinearCrossEntropy.apply(hidden.detach(), weight.detach(), targets, shard, smoothing, Gradients)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight, targets), (shard, smoothing) = ctx.saved_tensors, ctx.settings
        gradients, gain = Gradients(hidden, weight), abs(float(scale)) or 1.0
        for rows in _chunks(hidden, shard):
            gradients.add(rows, _from_logits(hidden[rows], weight, targets[rows], shard, smoothing, gain)[1])
        return *gradients.scaled(scale / gain, _passes(hidden).multiply), None, None, None


def _from_logits(
    hidden: Tensor, weight: Tensor, targets: Tensor, shard: _Shard, smoothing: float, gain: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the logits. With a `gain`, they are turned into their gradient times that."""
    passes, logits, local_targets = _passes(hidden), matmul(hidden, weight.T), targets - shard.first_id
    on_target, spread = 1 - smoothing, smoothing / shard.vocabulary
    if shard.cap:
        tanh = logits.div_(shard.cap).tanh_()
        logits = tanh * shard.cap
    lse, chosen, summed = _over_ranks(passes.statistics(logits, local_targets, shard.columns), shard)
    if gain:
        counted_lse = lse.where(targets != IGNORE_INDEX, torch.inf)
        counted_lse = counted_lse if gain == 1 else counted_lse - math.log(gain)
        passes.to_gradient(logits, local_targets, shard.columns, counted_lse, on_target * gain, spread * gain)
        if shard.cap:
            torch.ops.aten.tanh_backward(logits, tanh, grad_input=logits)
    return lse - on_target * chosen - spread * summed, logits


def _from_exponentials(hidden: Tensor, weight: Tensor, targets: Tensor, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, and the logits' gradient as a matrix and a share for each row. It makes no pass over the matrix:
    the product writes the softmax's numerators, and the division waits until the rows are narrow."""
    ids = targets.clamp(min=0)[:, None]
    chosen = (hidden[:, None] @ weight[ids].mT).flatten().float()
    grad, totals, shifts = exponentials(hidden, weight, columns, guess=chosen)
    grad.scatter_(1, ids, (grad.gather(1, ids) - totals[:, None]).to(grad.dtype))
    return totals.log() + (shifts - chosen), grad, (targets != IGNORE_INDEX) / totals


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

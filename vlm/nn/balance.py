"""How evenly routers use their experts: the balancing loss, and the load.

Both count only the tokens that have a target, of which none is padding or in a shared prefix. The loss compares each
of them with its own sample alone. So neither depends on what else is in a micro-batch.
"""

from typing import Any

import torch
from torch import Tensor

from vlm.batch import IGNORE_INDEX, Batch, Boundaries
from vlm.nn.experts import Routing
from vlm.parallel.context import ContextParallel


class Balance:
    """Adds up a step's routings on one rank. The loss, times `weight`, is the mean over blocks and targets."""

    def __init__(self, blocks: list[int], experts: int, weight: float, device: torch.device) -> None:
        """`blocks` are those of the whole decoder that have experts."""
        self._blocks, self.weight = blocks, weight
        # For each block, how many targets each expert got, and then the loss's sum.
        self.sums = torch.zeros(len(blocks), experts + 1, device=device)

    def add(self, routings: dict[int, Routing], batch: Batch, samples: int, cp: ContextParallel) -> Tensor:
        """Takes each block's routing at the batch's rows, and returns their weighted loss, summed over the targets."""
        if not routings:
            return self.sums.new_zeros(())
        is_target, ends = (batch.targets != IGNORE_INDEX).float(), sample_ends(batch.boundaries).long()
        owners = cp.stretch(ends.cumsum(0) - ends).index_select(0, batch.rows)
        chosen = torch.stack([each.chosen for each in routings.values()])
        blocks, top_k, experts = len(routings), chosen.shape[2], self.sums.shape[1] - 1
        cells, ones = (owners[:, None] * experts + chosen).flatten(1), is_target.repeat_interleave(top_k)
        own = ones.new_zeros(blocks, samples * experts).scatter_add_(1, cells, ones.expand(blocks, -1))
        own = own.view(blocks, samples, experts)
        counts = cp.sum(own)
        shares = counts * (experts * top_k / counts.sum(2, keepdim=True).clamp(min=1))
        with torch.set_grad_enabled(self.weight > 0):
            pairs = zip(shares, routings.values(), strict=True)
            terms = torch.stack(
                [(each.index_select(0, owners) * routing.probabilities).sum(1) for each, routing in pairs]
            )
            losses = (terms * is_target).sum(1)
        first = self._blocks.index(min(routings))
        self.sums[first : first + blocks] += torch.cat([own.sum(1), losses.detach()[:, None]], dim=1)
        return losses.sum() * (self.weight / len(self._blocks))


def sample_ends(boundaries: Boundaries) -> Tensor:
    """(T,) whether each token is its sample's last."""
    until = boundaries.visible_until
    return until == torch.arange(1, len(until) + 1, device=until.device)


def balance_figures(sums: Tensor, top_k: int) -> dict[str, Tensor]:
    """From the `sums` of all ranks."""
    counts, losses = sums[:, :-1], sums[:, -1]
    picks = counts.sum(1).clamp(min=1)
    return {
        "balance_loss": (losses * top_k / picks).mean(),
        "expert_load": (counts.amax(1) * counts.shape[1] / picks).amax(),
        "idle_experts": (counts == 0).float().mean(),
    }


class WithLoss(torch.autograd.Function):
    """A pipeline stage's output, whose backward pass is also that of a loss which arose in this stage."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, loss: Tensor) -> Tensor:
        return stream.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, grad.new_ones((), dtype=torch.float32)

"""The loss's passes over memory, in plain PyTorch. They see this rank's vocabulary shard alone."""

import torch
from torch import Tensor


def statistics(logits: Tensor, targets: Tensor, columns: int) -> Tensor:
    """Logits (R, V) and local targets (R,) -> (3, R) fp32: log-sum-exp, the target's logit or 0, the logits' sum."""
    real = logits[:, :columns].float()
    here = (targets >= 0) & (targets < columns)
    chosen = logits.gather(1, (targets * here)[:, None])[:, 0].float()
    return torch.stack([real.logsumexp(1), chosen.where(here, 0.0), real.sum(1)])


def to_gradient(logits: Tensor, targets: Tensor, columns: int, lse: Tensor, on_target: float, spread: float) -> None:
    """Overwrites the logits with softmax minus the wanted distribution, and with 0 in rows whose `lse` is infinite."""
    here = (targets >= 0) & (targets < columns)
    gradient = logits.float().sub_(lse[:, None]).exp_()
    if spread:
        gradient.sub_((spread * (lse != torch.inf))[:, None])
    gradient.scatter_add_(1, (targets * here)[:, None], -on_target * here[:, None].float())
    gradient[:, columns:] = 0
    logits.copy_(gradient)


def multiply(gradient: Tensor, scale: Tensor) -> None:
    gradient.mul_(scale)

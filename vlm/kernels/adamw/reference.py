"""AdamW on bf16 state in plain PyTorch. Rounding to nearest would drop every update below 1/256 of a weight."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

ELEMENTS_AT_ONCE = {"cpu": 2**16, "cuda": 2**22}  # bounds the fp32 copies; on a CPU, to what stays in its cache


class Update(NamedTuple):
    """The scalars of one step, with the bias corrections folded in."""

    beta1: float
    beta2: float
    decay: float
    step_size: float
    eps: float
    seed: int

    @classmethod
    def at(cls, step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float, seed: int) -> Self:
        first, second = 1 - betas[0] ** step, (1 - betas[1] ** step) ** 0.5
        return cls(*betas, 1.0 - lr * weight_decay, lr * second / first, eps * second, (seed * 1000003 + step) % 2**31)


def rounded_update(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, grad_scale: Tensor, update: Update
) -> None:
    generator = torch.Generator(param.device).manual_seed(update.seed)
    size = ELEMENTS_AT_ONCE[param.device.type]
    for chunk in zip(*(x.view(-1).split(size) for x in (param, exp_avg, exp_avg_sq, grad)), strict=True):
        p, m, v, g = (x.float() for x in chunk)
        g *= grad_scale
        m.lerp_(g, 1 - update.beta1)
        v.lerp_(g * g, 1 - update.beta2)
        p.mul_(update.decay).addcdiv_(m, v.sqrt() + update.eps, value=-update.step_size)
        for stored, exact in zip(chunk[:3], (p, m, v), strict=True):
            stored.copy_(_round_stochastically(exact, generator))


def _round_stochastically(x: Tensor, generator: torch.Generator) -> Tensor:
    """bf16 is the upper half of fp32: noise in the lower half carries over with just the right probability."""
    noise = torch.randint(2**16, x.shape, generator=generator, dtype=torch.int32, device=x.device)
    return ((x.view(torch.int32) + noise) & -(2**16)).view(torch.float32).where(x.isfinite(), x)

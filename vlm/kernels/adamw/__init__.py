"""One AdamW update: torch's fused one for fp32 state, and one that rounds stochastically for bf16 state."""

import torch
from torch import Tensor

from vlm.kernels.adamw import reference
from vlm.kernels.support import use_triton


@torch.no_grad()
def adamw_step(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    *,
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    grad_scale: Tensor,
    seed: int,
) -> None:
    """Updates contiguous tensors of one dtype and device in place. Steps count from 1.

    Gradients are multiplied by the scalar `grad_scale`, and may be overwritten. The rounding noise depends on the
    seed, the step and the place within a tensor alone, so copies of a parameter on several ranks stay equal.
    """
    states = [state for state in zip(params, grads, exp_avgs, exp_avg_sqs, strict=True) if state[0].numel()]
    if not states:
        return
    grad_scale = grad_scale.to(params[0].device, torch.float32).reshape(())
    if params[0].dtype == torch.bfloat16:
        update = reference.Update.at(step, lr, betas, eps, weight_decay, seed)
        if use_triton("AdamW", params[0].device, params[0].dtype):
            from vlm.kernels.adamw.fused import rounded_update
        else:
            from vlm.kernels.adamw.reference import rounded_update
        for state in states:
            rounded_update(*state, grad_scale, update)
        return
    params, grads, exp_avgs, exp_avg_sqs = map(list, zip(*states, strict=True))
    steps = [torch.full_like(grad_scale, step)] * len(params)
    torch._fused_adamw_(
        *(params, grads, exp_avgs, exp_avg_sqs, [], steps),
        lr=lr,
        beta1=betas[0],
        beta2=betas[1],
        weight_decay=weight_decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
        grad_scale=grad_scale.reciprocal(),  # torch divides by it
    )

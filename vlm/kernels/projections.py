"""Linear maps of one input, whose gradients are summed inside the matrix products.

Autograd would write each product to memory and add it up in a pass of its own: over the weights for the input's
gradient, and over the micro-batches for a weight's.
"""

from typing import Any

import torch
from torch import Tensor

from vlm.kernels.gemm import fused_gemm, takes_weight


def project(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """x (T, in) and weights (out, in) -> a (T, out) for each. For `backward` only, not for `autograd.grad`."""
    if torch.is_grad_enabled() and any(each.requires_grad for each in (x, *weights)):
        return _Project.apply(x, *weights)
    return tuple(x @ weight.T for weight in weights)  # torch 2.11 cannot compile `apply` with *args and no gradient


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x if any(weight.requires_grad for weight in weights) else None, *weights)
        return tuple(x @ weight.T for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        wants_x, *wanted = ctx.needs_input_grad
        each = zip(grads, weights, wanted, strict=True)
        weight_grads = [weight_gradient(grad, x, weight) if wants else None for grad, weight, wants in each]
        return input_gradient(list(grads), weights) if wants_x else None, *weight_grads


@torch.library.custom_op("vlm::input_gradient", mutates_args=())
def input_gradient(grads: list[Tensor], weights: list[Tensor]) -> Tensor:
    if all(grad.dim() == 2 and len(grad) for grad in grads) and all(map(takes_weight, weights)):
        sums: list[Tensor] = []  # it hides the sum so far behind its products, which cuBLAS does not
        for grad, weight in zip(grads, weights, strict=True):
            sums = fused_gemm("add" if sums else "keep", grad, [weight.T], sums)
        return sums[0]
    total = grads[0] @ weights[0]
    for grad, weight in zip(grads[1:], weights[1:], strict=True):
        total.addmm_(grad, weight)
    return total


@torch.library.custom_op("vlm::weight_gradient", mutates_args=())
def weight_gradient(grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Takes the sum so far away from the weight and returns it enlarged. Autograd then puts it back as a first
    gradient, without a copy, and the compiler sees an ordinary function with a new tensor as its result."""
    if not weight.is_leaf or weight.grad is None:
        return grad.T @ x
    total, weight.grad = weight.grad, None
    return total.addmm_(grad.T, x)


input_gradient.register_fake(lambda grads, weights: grads[0].new_empty(grads[0].shape[0], weights[0].shape[1]))
weight_gradient.register_fake(lambda grad, x, weight: weight.new_empty(weight.shape))

"""The loss's gradients, which are taken in the forward pass while each chunk's logits are at hand."""

from collections.abc import Callable

import torch
from torch import Tensor

from vlm.kernels.float8.casts import GRADIENTS, VALUES, Scaled, add_product, product, quantize
from vlm.kernels.linear import matmul
from vlm.kernels.projections import weight_gradient

FLOAT8_SCALE = 2.0**-15  # a logit's gradient is at most 1, so probabilities down to 1e-9 survive
Multiply = Callable[[Tensor, Tensor], None]


class Gradients:
    """Of hidden (R, d) and weight (V, d), where they are wanted."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self.hidden, self.weight = hidden, weight
        self.for_hidden = hidden.new_empty(hidden.shape) if hidden.requires_grad else None
        self.for_weight = torch.zeros_like(weight) if weight.requires_grad and not len(hidden) else None

    def add(self, rows: slice, grad: Tensor, shares: Tensor | None = None) -> None:
        """The gradient of these rows' logits is `grad`, with each row times its share."""
        if self.for_hidden is not None:
            self.for_hidden[rows] = _times(matmul(grad, self.weight), shares)
        if self.weight.requires_grad:
            self._add_to_weight(grad, _times(self.hidden[rows], shares))

    def scaled(self, scale: Tensor, multiply: Multiply) -> tuple[Tensor | None, Tensor | None]:
        """Works in place, and so only once."""
        for gradient in (self.for_hidden, self.for_weight):
            if gradient is not None:
                multiply(gradient, scale)
        return self.for_hidden, self.for_weight

    def _add_to_weight(self, grad: Tensor, hidden: Tensor) -> None:
        if self.for_weight is None:
            self.for_weight = matmul(grad.T, hidden)
        elif grad.is_cuda:
            self.for_weight.addmm_(grad.T, hidden)
        else:
            self.for_weight += matmul(grad.T, hidden)


class SummedInPlace(Gradients):
    """For a single chunk. The weight's product waits for the scale, and then adds to the earlier micro-batches'."""

    def scaled(self, scale: Tensor, multiply: Multiply) -> tuple[Tensor | None, Tensor | None]:
        grad, hidden = self._waiting
        return super().scaled(scale, multiply)[0], weight_gradient(grad, _times(hidden, scale.view(1)), self.weight)

    def _add_to_weight(self, grad: Tensor, hidden: Tensor) -> None:
        self._waiting = grad, hidden


class InFloat8(Gradients):
    """The logits, and with them the loss, stay as exact as in bf16."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        super().__init__(hidden, weight)
        self._weight_t = quantize(weight, VALUES, transposed=True)[1]

    def add(self, rows: slice, grad: Tensor, shares: Tensor | None = None) -> None:
        scale = grad.new_full((), FLOAT8_SCALE, dtype=torch.float32)
        gain = (1 if shares is None else shares) / scale
        casts = torch.ops.vlm.float8_cast([grad], gain, GRADIENTS, self.weight.requires_grad)
        grad8, grad8_t = (Scaled(values, scale) for values in casts)
        if self.for_hidden is not None:
            self.for_hidden[rows] = product(grad8, self._weight_t, grad.dtype, short_sums=False)
        if self.weight.requires_grad:
            hidden_t = quantize(self.hidden[rows], VALUES, transposed=True)[1]
            if self.for_weight is None:
                self.for_weight = product(grad8_t, hidden_t, grad.dtype, short_sums=False)
            else:
                self.for_weight = add_product(self.for_weight, grad8_t, hidden_t)


def _times(x: Tensor, factors: Tensor | None) -> Tensor:
    """Each row times its fp32 factor, rounded once."""
    return x if factors is None else torch.mul(x, factors[:, None], out=torch.empty_like(x))

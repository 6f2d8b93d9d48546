"""The short convolution in front of a recurrent mixer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlm.kernels.convolution import causal_convolution, convolution_step, last_window
from vlm.nn.cache import Step
from vlm.nn.context import Context
from vlm.nn.parameters import Init, Layer, Spec, local
from vlm.parallel.tensor import TensorParallel


class Convolution(Layer):
    """Causal and depthwise, with the channels split over the ranks in whole `unit`s. The weight has Conv1d's shape."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, channels: int, taps: int, init: Init, *, bias: bool, tp: TensorParallel, unit: int = 1) -> None:
        super().__init__(tp)
        self.declare("weight", Spec((channels, 1, taps), init, split=0, unit=unit, decays=True))
        if bias:
            self.declare("bias", Spec((channels,), init, split=0, unit=unit))
        else:
            self.bias = None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(T, this rank's channels) -> the same."""
        weight, bias = local(self.weight)[:, 0], None if self.bias is None else local(self.bias)
        positions, cache = context.boundaries.positions, context.cache
        if (cp := context.cp).size > 1:
            reach = weight.shape[1]
            x, positions = torch.cat([cp.before(x, reach), x]), F.pad(cp.stretch(positions), (reach, 0))
            return causal_convolution(x, weight, bias, positions)[reach:]
        if isinstance(cache, Step):
            y, window = convolution_step(x, weight, bias, cache.recall(self))
            cache.remember(self, window)
            return y
        if cache is not None:
            cache.remember(self, last_window(x, positions, cache.last, weight.shape[1]))
        return causal_convolution(x, weight, bias, positions)

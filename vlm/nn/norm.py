"""RMSNorm and LayerNorm."""

from typing import Literal

import torch
from torch import Tensor

from vlm.kernels.norm import normalize
from vlm.nn.parameters import Layer, Spec, local, ones, zeros
from vlm.parallel.tensor import ALONE, TensorParallel


class Norm(Layer):
    """RMSNorm or LayerNorm over the last dimension, of the residual stream or (`per_head`) of this rank's heads.

    A `centred` norm stores its gain less 1.
    """

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        kind: Literal["rms", "layer"],
        width: int,
        eps: float,
        tp: TensorParallel = ALONE,
        *,
        per_head: bool = False,
        centred: bool = False,
        multiplier: float | None = None,
    ) -> None:
        super().__init__(tp)
        self.kind, self.eps, self.per_head = kind, eps, per_head
        self.centred = centred
        # As a number, it would make torch.compile build a graph for every value.
        self.multiplier = None if multiplier is None else torch.tensor(multiplier, device="cpu")
        self.declare("weight", Spec((width,), zeros if centred else ones))
        if kind == "layer":
            self.declare("bias", Spec((width,), zeros))

    @property
    def is_plain_rms(self) -> bool:
        """Whether the layer is nothing but an RMSNorm that multiplies by its weight."""
        return type(self) is Norm and self.kind == "rms" and not self.centred and self.multiplier is None

    @property
    def gain(self) -> Tensor:
        weight = self._replicated(self.weight)
        gain = weight.float() + 1 if self.centred else weight  # bf16 would round a small γ away
        return gain if self.multiplier is None else gain * self.multiplier

    def forward(self, x: Tensor) -> Tensor:
        gain = self.gain
        bias = None if self.kind == "rms" else self._replicated(self.bias).to(gain.dtype)
        return normalize(x.to(gain.dtype), gain, bias, self.eps).to(self.weight.dtype)

    def _replicated(self, parameter: Tensor) -> Tensor:
        return (self.tp.fan_out if self.per_head else self.tp.on_stream)(local(parameter))

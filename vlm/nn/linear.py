"""The linear layer, with its share of a tensor-parallel weight, or a weight in 4 bits, and its LoRA adapter."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from vlm.kernels.float8 import float8_project
from vlm.kernels.four_bit import Kind, four_bit_linear, packed_bytes
from vlm.kernels.linear import linear
from vlm.kernels.lora import Adapted, Form, adapted_project
from vlm.kernels.projections import project
from vlm.nn.parameters import Init, Layer, Rate, Spec, local, uniform, zeros
from vlm.parallel.tensor import ALONE, TensorParallel

SMALLEST_FLOAT8_SIDE = 256  # of a weight; below it, the casts cost more than the product saves


class Linear(Layer):
    """Column-parallel when its outputs are split, row-parallel when its inputs are, and otherwise whole.

    A column-parallel layer reads what `tp.enter` returned, and a row-parallel one writes to the residual stream.
    A whole layer in a group reads the same as the first, and gives every rank's heads the same result.
    """

    weight: Tensor
    bias: Tensor | None
    lora_a: Tensor
    lora_b: Tensor
    packed: Tensor
    update_a: Tensor
    update_b: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        init: Init,
        *,
        bias: bool = False,
        tp: TensorParallel = ALONE,
        split: Literal["outputs", "inputs"] | None = None,
        unit: int = 1,
    ) -> None:
        super().__init__(tp)
        self.split = split
        self.multiplier = 1.0  # of the product, adapters included, but not of the bias
        self.float8 = False
        self.sums_in_place = False  # whether gradients are added up inside their products
        self.fuses_adapter = False  # whether its term joins the weight's own sums
        self.takes_epilogues = False  # in a frozen tower
        self.lora_scale: float | None = None
        self.four_bit: Kind | None = None
        dimension = {"outputs": 0, "inputs": 1, None: None}[split]
        self.shape = [outputs, inputs]  # of the whole weight
        self.declare("weight", Spec((outputs, inputs), init, dimension, unit, decays=True))
        if bias:
            self.declare("bias", Spec((outputs,), zeros, 0 if split == "outputs" else None, unit))
        else:
            self.bias = None

    @property
    def suits_float8(self) -> bool:
        """By the whole weight's shape, so that every layout rounds the same layers."""
        return not self.four_bit and min(self.shape) >= SMALLEST_FLOAT8_SIDE

    @property
    def is_plain(self) -> bool:
        """Whether the layer is nothing but a product with its weight."""
        return type(self) is Linear and self.specs.keys() == {"weight"} and self.multiplier == 1

    @property
    def is_adapted(self) -> bool:
        """Whether the layer is nothing but a weight, a LoRA adapter and perhaps a bias."""
        own = self.specs.keys() - {"weight", "packed", "bias"}
        return type(self) is Linear and own == {"lora_a", "lora_b"} and self.multiplier == 1

    @property
    def form(self) -> Form:
        return self.four_bit or ("float8" if self.float8 else "plain")

    @property
    def frozen(self) -> Tensor:
        return local(self.packed if self.four_bit else self.weight)

    @property
    def adapted(self) -> Adapted:
        assert self.lora_scale is not None
        return Adapted(self.frozen, local(self.lora_a), local(self.lora_b), self.lora_scale)

    def adapt(self, rank: int, scale: float) -> None:
        """Adds a LoRA adapter. The factor that touches the split dimension is split with it."""
        weight = self.specs["packed" if self.four_bit else "weight"]
        weight, (outputs, inputs) = replace(weight, packs=0), self.shape
        a_split, b_split = (weight.split if self.split == side else None for side in ("inputs", "outputs"))
        # Where the weight has a rate of its own, these let an adapter move the output as fast as the weight would.
        a, b = (
            replace(weight, rate=weight.rate and Rate(weight.rate.share * by)) for by in (inputs**-0.5, inputs / rank)
        )
        self.declare("lora_a", replace(a, shape=(rank, inputs), init=uniform(inputs**-0.5), split=a_split))
        self.declare("lora_b", replace(b, shape=(outputs, rank), init=zeros, split=b_split))
        self.lora_scale = scale

    def quantize(self, kind: Kind, rank: int = 0) -> None:
        """Holds the weight in 4 bits. What earlier adapters added stays beside it, frozen, with this `rank`."""
        assert self.tp.size == 1, "blocks of 4-bit weights run across a shard's edges"
        weight, (outputs, inputs) = self.specs.pop("weight"), self.shape
        del self.weight
        self.four_bit = kind
        self.declare(
            "packed", replace(weight, shape=(packed_bytes(outputs * inputs),), split=None, packs=outputs * inputs)
        )
        if rank:
            self.declare("update_a", Spec((rank, inputs), zeros))
            self.declare("update_b", Spec((outputs, rank), zeros))

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else local(self.bias)
        if self.split != "inputs" or self.tp.size == 1:
            return self.product(x, bias)
        y = self.tp.leave(self.product(x))
        return y if bias is None else y + self.tp.on_stream(bias)

    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """This rank's share of the result, before any communication."""
        if self.multiplier == 1:
            return self._unscaled(x, bias)
        return _biased(self._unscaled(x, None) * self.multiplier, bias)

    def _unscaled(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.fuses_adapter:
            return _biased(adapted_project(self.form, x, [self.adapted])[0], bias)
        y = self._without_adapter(x, bias)
        if self.lora_scale is None:
            return y
        a, b = local(self.lora_a).to(y.dtype), local(self.lora_b).to(y.dtype)  # on a single rank they are fp32
        if self.split != "inputs":
            a = self.tp.fan_out(a)
        if self.split != "outputs":
            b = self.tp.fan_out(b)
        return y + linear(linear(x, a) * self.lora_scale, b)

    def _without_adapter(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.four_bit:
            y = four_bit_linear(x, local(self.packed), self.shape, self.four_bit)
            if "update_a" in self.specs:
                y = y + linear(linear(x, local(self.update_a)), local(self.update_b))
        else:
            weight = local(self.weight) if self.split else self.tp.fan_out(local(self.weight))
            if not (self.float8 or (self.sums_in_place and weight.requires_grad)):
                return linear(x, weight, bias)
            (y,) = (float8_project if self.float8 else project)(x, weight)
        return _biased(y, bias)


def side_by_side(x: Tensor, *layers: Linear) -> tuple[Tensor, ...]:
    """The outputs of column-parallel layers that all read x."""
    if all(each.is_plain and each.sums_in_place for each in layers):
        return project(x, *(local(each.weight) for each in layers))
    if all(each.is_plain and each.float8 for each in layers):
        return float8_project(x, *(local(each.weight) for each in layers))
    if all(each.fuses_adapter and each.form == layers[0].form for each in layers):
        outputs = adapted_project(layers[0].form, x, [each.adapted for each in layers])
        return tuple(_biased(y, each.bias) for y, each in zip(outputs, layers, strict=True))
    return tuple(each(x) for each in layers)


def _biased(y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else y + local(bias)

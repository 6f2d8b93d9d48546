"""A mixture of experts: each token goes through the few SwiGLUs that a router chooses for it. None is ever dropped.

Tensor parallelism splits every expert's inner channels, as it does an MLP's. No shape depends on the router's choices,
so the host never waits for them, unless expert parallelism has to send the tokens to other ranks.
"""

from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vlm.kernels.grouped import grouped_linear
from vlm.kernels.grouped.dispatch import Dispatch
from vlm.kernels.linear import linear
from vlm.nn.block import Block
from vlm.nn.mlp import SwiGLU
from vlm.nn.parameters import Init, Layer, Spec, local, uniform, zeros
from vlm.parallel.group import Group
from vlm.parallel.tensor import ALONE, TensorParallel


class Routing(NamedTuple):
    probabilities: Tensor  # (T, experts) in fp32
    chosen: Tensor  # (T, experts for a token)


class Gate(Layer):
    """Scores tokens. It is whole on every rank, and is never adapted, quantized or run in float8."""

    weight: Tensor

    def __init__(self, width: int, scores: int, init: Init, tp: TensorParallel) -> None:
        super().__init__(tp)
        self.declare("weight", Spec((scores, width), init, decays=True))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.tp.fan_out(local(self.weight)))


class GroupedLinear(Layer):
    """A matrix for each expert, and with LoRA an adapter for each. It leaves all communication to its caller."""

    weight: Tensor
    lora_a: Tensor
    lora_b: Tensor

    def __init__(
        self, shape: tuple[int, int, int], top_k: int, init: Init, tp: TensorParallel, split: Literal[1, 2]
    ) -> None:
        """`shape` is (experts, outputs, inputs)."""
        super().__init__(tp)
        self.active_share = top_k / shape[0]
        self.lora_scale: float | None = None
        self.declare("weight", Spec(shape, init, split, decays=True))

    def adapt(self, rank: int, scale: float) -> None:
        weight = self.specs["weight"]
        experts, outputs, inputs = weight.shape
        a_split, b_split = (side if weight.split == side else None for side in (2, 1))
        self.declare(
            "lora_a", replace(weight, shape=(experts, rank, inputs), init=uniform(inputs**-0.5), split=a_split)
        )
        self.declare("lora_b", replace(weight, shape=(experts, outputs, rank), init=zeros, split=b_split))
        self.lora_scale = scale

    def divide(self, ep: Group) -> None:
        """Keeps only this rank's experts. Before the layer has storage, and before any of it is frozen."""
        self.ep = ep
        for name, spec in self.specs.items():
            self.declare(name, spec)

    def forward(self, x: Tensor, ends: Tensor, low: Tensor | None = None) -> Tensor:
        """`low` is x times the adapter's first factor, if the caller has that."""
        y = grouped_linear(x, local(self.weight), ends)
        if self.lora_scale is None:
            return y
        a, b = local(self.lora_a).to(x.dtype), local(self.lora_b).to(x.dtype)
        a, b = (self.tp.fan_out(a), b) if self.specs["weight"].split == 1 else (a, self.tp.fan_out(b))
        return y + grouped_linear((grouped_linear(x, a, ends) if low is None else low) * self.lora_scale, b, ends)


def side_by_side(x: Tensor, ends: Tensor, *layers: GroupedLinear) -> list[Tensor]:
    """The outputs of layers whose outputs are split. Their adapters read x once, and give it one gradient."""
    if any(each.lora_scale is None for each in layers):
        return [each(x, ends) for each in layers]
    a = torch.cat([local(each.lora_a) for each in layers], dim=1).to(x.dtype)
    lows = grouped_linear(x, layers[0].tp.fan_out(a), ends).chunk(len(layers), dim=1)
    return [each(x, ends, low) for each, low in zip(layers, lows, strict=True)]


class Experts(nn.Module):
    def __init__(
        self, count: int, top_k: int, width: int, inner: int, tp: TensorParallel, init: Init, output_init: Init
    ) -> None:
        super().__init__()
        self.count, self.top_k = count, top_k
        self.ep: Group = ALONE
        self.gate_proj, self.up_proj = (GroupedLinear((count, inner, width), top_k, init, tp, 1) for _ in "gu")
        self.down_proj = GroupedLinear((count, width, inner), top_k, output_init, tp, 2)

    def divide(self, ep: Group) -> None:
        self.ep = ep
        for layer in (self.gate_proj, self.up_proj, self.down_proj):
            layer.divide(ep)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """(T, width) -> this rank's share of the weighted sum of each token's experts."""
        dispatch = Dispatch.of(chosen, self.count)
        weights = weights.flatten().index_select(0, dispatch.order).to(x.dtype)
        if self.ep.size == 1:
            return dispatch.collect(self.transform(dispatch.spread(x), weights, dispatch.ends))
        rows = self._transform_at_their_ranks(dispatch.spread(x), weights, dispatch.ends)
        # With these indexes kept, a recomputation ends before the rows would travel back.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            return dispatch.collect(rows)

    def transform(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Each row through its expert, times its weight. The rows are sorted by this rank's experts."""
        gate, up = side_by_side(rows, ends, self.gate_proj, self.up_proj)
        # Weighting before the last product spares the backward pass its result, which is wider.
        return self.down_proj(F.silu(gate) * up * weights[:, None], ends)

    def _transform_at_their_ranks(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        ep = self.ep
        going = ends.diff(prepend=ends.new_zeros(1)).view(ep.size, -1)
        coming = ep.swap(going)  # from each rank, for each of this one's experts
        sent, received = torch.stack([going, coming]).sum(2).tolist()
        rows, weights = ep.exchange(rows, sent, received), ep.exchange(weights, sent, received)
        # They arrive sorted by their rank first.
        own = torch.arange(coming.shape[1], device=rows.device).repeat(ep.size)
        here = Dispatch.of(own.repeat_interleave(coming.flatten(), output_size=len(rows))[:, None], coming.shape[1])
        rows = here.spread(rows)
        rows = here.collect(self.transform(rows, weights.index_select(0, here.order), here.ends))
        return ep.exchange(rows, received, sent)


class Mixture(nn.Module):
    """In an MLP's place. A `shared_expert` takes every token, behind a gate of its own."""

    def __init__(
        self,
        width: int,
        experts: Experts,
        shared_expert: SwiGLU | None,
        normalize: bool,
        tp: TensorParallel,
        init: Init,
    ) -> None:
        super().__init__()
        self.normalize, self.tp = normalize, tp
        self.gate, self.experts, self.shared_expert = Gate(width, experts.count, init, tp), experts, shared_expert
        if shared_expert is not None:
            self.shared_expert_gate = Gate(width, 1, init, tp)

    def route(self, x: Tensor) -> Routing:
        probabilities = self.gate(x).float().softmax(dim=1)
        return Routing(probabilities, probabilities.detach().topk(self.experts.top_k, dim=1).indices)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        weights = routing.probabilities.gather(1, routing.chosen)
        weights = weights / weights.sum(1, keepdim=True) if self.normalize else weights
        if (shared := self.shared_expert) is None:
            return self.tp.leave(self.experts(x, routing.chosen, weights))
        # In this order FSDP sees the experts' backward pass begin before a recomputation does, and gathers them once.
        y = shared.down_proj.product(shared.inner(x) * self.shared_expert_gate(x).sigmoid())
        return self.tp.leave(y + self.experts(x, routing.chosen, weights))


class SparseBlock(Block):
    """Returns its routing after the stream. Noting it on the side would happen twice in a block that is recomputed."""

    mlp: Mixture

    def _feed_forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, normed = self.around_mlp.fork(x, self.mlp_norm)
        routing = self.mlp.route(normed)
        return self.around_mlp.join(x, partial(self.mlp, routing=routing), normed), *routing


def active_share(layer: nn.Module) -> float:
    """Of a layer's own weights, the share that one token meets."""
    return layer.active_share if isinstance(layer, GroupedLinear) else 1.0

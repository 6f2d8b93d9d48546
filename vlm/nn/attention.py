"""The attention mixer."""

from functools import partial

from torch import Tensor, nn

from vlm.kernels.attention import attention
from vlm.kernels.paged_attention import Turn, is_fused
from vlm.kernels.rope import rotate
from vlm.kernels.rope.normed import normed_and_turned
from vlm.nn.cache import Step
from vlm.nn.context import Context
from vlm.nn.decoding import thin_side_by_side
from vlm.nn.linear import Linear, side_by_side
from vlm.nn.norm import Norm
from vlm.nn.parameters import Init
from vlm.parallel.tensor import TensorParallel


class Attention(nn.Module):
    """Grouped-query attention. A rank holds whole key heads, each with all the query heads that read it."""

    def __init__(
        self,
        width: int,
        heads: int,
        key_heads: int,
        head_width: int,
        tp: TensorParallel,
        *,
        scale: float,
        init: Init,
        output_init: Init,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        centred: bool = False,
        gated: bool = False,
    ) -> None:
        """If it is `gated`, `q_proj` has a gate on each head's output after that head's query."""
        super().__init__()
        self.head_width, self.scale, self.gated = head_width, scale, gated
        group = heads // key_heads * head_width
        self.q_proj, self.k_proj, self.v_proj = (
            Linear(width, key_heads * unit, init, bias=qkv_bias, tp=tp, split="outputs", unit=unit)
            for unit in (group * (1 + gated), head_width, head_width)
        )
        self.q_norm, self.k_norm = (
            Norm("rms", head_width, qk_norm_eps, tp, per_head=True, centred=centred) if qk_norm_eps else nn.Identity()
            for _ in "qk"
        )
        self.o_proj = Linear(heads * head_width, width, output_init, bias=out_bias, tp=tp, split="inputs", unit=group)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's heads × head width)."""
        project = thin_side_by_side if isinstance(context.cache, Step) else side_by_side
        projected = project(x, self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (each.unflatten(1, (-1, self.head_width)) for each in projected)
        if self.gated:
            return self._attend(q[:, 0::2], k, v, context) * q[:, 1::2].flatten(1).sigmoid()
        return self._attend(q, k, v, context)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        if (turn := self._turn_for_the_cache(q, context)) is None:
            q, k = self._turned(q, k, context.rotation)

        if (cp := context.cp).size > 1:
            heads = q.shape[1]
            copies = cp.key_copies(k.shape[1], heads // k.shape[1])
            k, v = (cp.to_heads(each.repeat_interleave(copies, dim=1)) for each in (k, v))
            return cp.to_tokens(attention(cp.to_heads(q), k, v, context.boundaries, self.scale), heads).flatten(1)
        if (cache := context.cache) is None:
            return attention(q, k, v, context.boundaries, self.scale).flatten(1)
        if isinstance(cache, Step):
            return cache.attend(self, q, k, v, self.scale, turn=turn).flatten(1)
        return cache.attend(self, q, k, v, partial(attention, scale=self.scale), turn).flatten(1)

    def _turned(self, q: Tensor, k: Tensor, rotation: Tensor | None) -> tuple[Tensor, Tensor]:
        q_norm, k_norm = self.q_norm, self.k_norm
        if rotation is None:
            return q_norm(q), k_norm(k)
        if not (isinstance(q_norm, Norm) and isinstance(k_norm, Norm)):
            return rotate(q, k, rotation)
        return normed_and_turned(q, q_norm.gain, q_norm.eps, rotation), normed_and_turned(
            k, k_norm.gain, k_norm.eps, rotation
        )

    def _turn_for_the_cache(self, q: Tensor, context: Context) -> Turn | None:
        """The norms and RoPE, if the cache can apply them as it writes."""
        rotation, q_norm, k_norm = context.rotation, self.q_norm, self.k_norm
        if context.cache is None or rotation is None or 2 * rotation.shape[2] < self.head_width:
            return None
        if not is_fused(q.device, q.dtype, self.head_width):
            return None
        if not (isinstance(q_norm, Norm) and isinstance(k_norm, Norm)):
            return Turn(rotation)
        return Turn(rotation, q_norm.weight, k_norm.weight, q_norm.eps) if q_norm.is_plain_rms else None

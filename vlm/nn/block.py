"""A block: a mixer and an optional MLP, each behind a norm and added to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vlm.nn.context import Context
from vlm.nn.linear import Linear
from vlm.nn.norm import Norm
from vlm.parallel.tensor import ALONE, TensorParallel


class Mixer(Protocol):
    """Mixes tokens. The block applies `o_proj` to the result, since it may need only some of its rows."""

    o_proj: Linear

    def __call__(self, x: Tensor, context: Context) -> Tensor:
        """(T, width) -> (T, this rank's channels)."""


@dataclass(frozen=True)
class Residual:
    """How a branch leaves the stream, and joins it again. The defaults are a plain sum on one rank."""

    tp: TensorParallel = ALONE
    stream_gain: float = 1.0
    branch_gain: float = 1.0
    in_fp32: bool = False  # whatever the weights' precision

    def start(self, embeddings: Tensor) -> Tensor:
        return self.tp.to_stream(embeddings.float() if self.in_fp32 else embeddings)

    def fork(self, stream: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """The stream, to be used from here on, and the branch's input."""
        return stream, self.tp.enter(norm(stream))

    def join(self, stream: Tensor, layer: Any, x: Tensor) -> Tensor:
        """Adds `layer(x)`, the end of the branch."""
        stream = stream if self.stream_gain == 1 else stream * self.stream_gain
        return stream.add(layer(x), alpha=self.branch_gain)


class Block(nn.Module):
    def __init__(self, mixer: Mixer, mlp: nn.Module | None, new_norm: Callable[[], Norm], residual: Residual) -> None:
        super().__init__()
        self.recompute = False
        self.around_mixer = self.around_mlp = residual  # which `fuse` swaps for faster ones
        self.mixer_norm, self.mixer = new_norm(), mixer
        if mlp is not None:
            self.mlp_norm = new_norm()
        self.mlp = mlp

    def forward(self, x: Tensor, context: Context, rows: Tensor | None = None) -> Any:
        """(T, width) -> (T, width), or only the given rows of it."""
        if self.recompute:
            return checkpoint(self._compute, x, context, rows, use_reentrant=False, preserve_rng_state=False)
        return self._compute(x, context, rows)

    def _compute(self, x: Tensor, context: Context, rows: Tensor | None) -> Any:
        return self._feed_forward(self.mix(x, context, rows))

    def mix(self, x: Tensor, context: Context, rows: Tensor | None) -> Tensor:
        x, normed = self.around_mixer.fork(x, self.mixer_norm)
        mixed = self.mixer(normed, context)
        if rows is not None:
            x, mixed = x.index_select(0, rows), mixed.index_select(0, rows)
        return self.around_mixer.join(x, self.mixer.o_proj, mixed)

    def _feed_forward(self, x: Tensor) -> Any:
        if self.mlp is None:
            return x
        x, normed = self.around_mlp.fork(x, self.mlp_norm)
        return self.around_mlp.join(x, self.mlp, normed)

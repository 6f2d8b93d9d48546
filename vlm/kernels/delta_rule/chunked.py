"""The delta rule in plain PyTorch, as matrix products over N chunks of C tokens.

Within a chunk, what each token writes solves a triangular system, and is affine in the state that the chunk receives.
So is the state that it hands on. All chunks are solved at once, and only that last map is applied in sequence.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK = {"cpu": 32, "cuda": 64}
FORGOTTEN = -30.0  # a log-decay below which nothing is left; exp and products are slow where they underflow


class Chunks(NamedTuple):
    keys: Tensor  # (N, H, C, K)
    writes: Tensor  # (N, H, C, V), what each token adds along its key
    decay: Tensor  # (N, H, C, C), what is left at token i of the write of token j
    carry: Tensor  # (N, H, C, 1), what is left at token i of the incoming state
    states: Tensor  # (N, H, K, V), incoming

    def read(self, q: Tensor) -> Tensor:
        """(T, H, K) -> (T, H, V)."""
        queries = _in_chunks(q.to(self.keys.dtype), self.keys.shape[2])
        out = (queries * self.carry) @ self.states + (queries @ self.keys.mT * self.decay) @ self.writes
        return out.transpose(1, 2).flatten(0, 1)[: q.shape[0]]

    def states_after(self, tokens: Tensor) -> Tensor:
        """(B,) -> (B, H, K, V)."""
        chunk, row = tokens // self.keys.shape[2], tokens % self.keys.shape[2]
        keys = self.keys[chunk] * self.decay[chunk, :, row, :, None]
        return self.carry[chunk, :, row, :, None] * self.states[chunk] + keys.mT @ self.writes[chunk]


def solve_chunks(k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, positions: Tensor) -> Chunks:
    size, wide = CHUNK["cuda" if k.is_cuda else "cpu"], torch.promote_types(v.dtype, torch.float32)
    k, v, log_decay, beta = (_in_chunks(x.to(wide), size) for x in (k, v, log_decay[..., None], beta[..., None]))
    positions = _in_chunks(positions[:, None, None], size)

    index = torch.arange(size, device=k.device)[:, None]
    back = index - index.T
    visible = ((back >= 0) & (back <= positions)).to(wide)
    elapsed = log_decay.cumsum(2)
    decay = ((elapsed - elapsed.mT) * visible).clamp(min=FORGOTTEN).exp() * visible
    carry = elapsed.clamp(min=FORGOTTEN).exp() * (positions > index)

    # writes = fresh - erased @ state. The solver reads nothing on or above the diagonal.
    weighted = k * beta
    system, sides = weighted @ k.mT * decay, torch.cat([v * beta, weighted * carry], dim=3)
    solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
    widths = [v.shape[3], k.shape[3]]
    fresh, erased = solved.split(widths, dim=3)

    added, removed = ((k.mT * decay[:, :, -1:]) @ solved).split(widths, dim=3)
    kept = carry[:, :, -1:] * torch.eye(k.shape[3], dtype=wide, device=k.device) - removed
    states = _recur(kept, added)
    return Chunks(k, fresh - erased @ states, decay, carry, states)


def _in_chunks(x: Tensor, size: int) -> Tensor:
    """(T, H, D) -> (N, H, C, D). Zeros fill the last chunk."""
    count = (x.shape[0] + size - 1) // size
    padded = F.pad(x, (0, 0, 0, 0, 0, count * size - x.shape[0]))
    return padded.unflatten(0, (count, size)).transpose(1, 2).contiguous()


# As an operator, the loop is opaque to torch.compile, which would otherwise unroll it for every length.
@torch.library.custom_op("vlm::affine_recurrence", mutates_args=())
def _recur(kept: Tensor, added: Tensor) -> Tensor:
    """states[0] = 0, and states[n + 1] = kept[n] @ states[n] + added[n]."""
    states = added.new_zeros(added.shape)
    states[1:] = added[:-1]
    each = states.unbind()
    for matrix, before, after in zip(kept.unbind(), each, each[1:], strict=False):
        after.baddbmm_(matrix, before)
    return states


@_recur.register_fake
def _(kept: Tensor, added: Tensor) -> Tensor:
    return added.new_empty(added.shape)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient follows the same recurrence, from the last chunk to the first."""
    kept, states = ctx.saved_tensors
    for_added = _recur(kept.flip(0).mT, grad.flip(0)).flip(0)
    return for_added @ states.mT, for_added


_recur.register_autograd(_differentiate, setup_context=_save)

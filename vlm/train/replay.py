"""Replays a decoder's blocks as CUDA graphs, where launching their kernels takes the host as long as they take to run.

A graph has one length and fixed addresses. So a micro-batch is copied into buffers and padded to the next of a few
lengths, each of which gets a forward and a backward graph when it first comes.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vlm.batch import Boundaries
from vlm.kernels.graphs import Recorder
from vlm.nn.context import Context
from vlm.train.optimizer import local_gradient

MOST_GRAPHS = 96
LEAST_STEP = 256  # from one length to the next. The fused products take so many tokens at a time anyway
STEP_WORK = 4e11  # weights times tokens, which an H100 does in 3 ms


class Replay:
    """For blocks of attention that train nothing but adapters. Their hooks run only while they are recorded.

    A backward pass must follow each forward one, since all graphs keep their activations in the same memory.
    """

    def __init__(self, blocks: Sequence[nn.Module], most_tokens: int) -> None:
        weights = [weight for block in blocks for weight in block.parameters()]
        self._trained = [weight for weight in weights if weight.requires_grad]
        self._step, self._most_tokens = int(STEP_WORK / sum(map(Tensor.numel, weights))), most_tokens
        self._gradients = list(map(torch.empty_like, self._trained))
        self._buffers: dict[str, Tensor] = {}
        self._graphs = OrderedDict[tuple[str, int, bool], torch.cuda.CUDAGraph]()
        self._recorder: Recorder | None = None  # from the end of the first pass on

    def release(self) -> None:
        """Frees the graphs' memory for other work, until the next pass."""
        self._graphs.clear()
        if self._recorder is not None:
            self._recorder.start_afresh()

    def padded(self, tokens: int) -> int:
        """By less than a quarter, unless they are very few."""
        step = 1 << max(min(self._step, tokens // 4), tokens // 32, LEAST_STEP).bit_length() - 1
        return min(tokens + -tokens % step, self._most_tokens)

    def __call__(self, run: Callable[[Tensor, Context], Tensor], x: Tensor, context: Context) -> Tensor:
        """What `run(x, context)` gives, for a `run` that is always the same."""
        if len(x) > self._most_tokens or not (self._trained or x.requires_grad):
            return run(x, context)
        self._run, self._length, self._wants_x = run, self.padded(len(x)), x.requires_grad
        rotation = None if context.rotation is None else self._held("rotation", context.rotation)
        self._context = Context(self._held_boundaries(context.boundaries), rotation, None)
        # Only an empty tensor stands for the weights, which as inputs would tie the recording stream to the usual one.
        return _Pass.apply(self, x, x.new_empty(0, requires_grad=True))

    def forward(self, x: Tensor) -> Tensor:
        self._x = self._held("x", x).requires_grad_(self._wants_x)
        self._play(self._forward)
        return self._buffers["y"][: len(x)].clone()

    def backward(self, grad: Tensor) -> Tensor | None:
        """Returns x's gradient, and adds the weights' to their own."""
        self._grad = self._held("y", grad)
        self._play(self._backward)
        self._recorder = self._recorder or Recorder(grad.device)
        if self._trained and self._trained[0].grad is None:
            copies = torch._foreach_mul(self._gradients, 1)  # in a few launches
            for weight, copy in zip(self._trained, copies, strict=True):
                weight.grad = copy
        elif self._trained:
            torch._foreach_add_(list(map(local_gradient, self._trained)), self._gradients)
        return self._buffers["x"][: len(grad)].clone() if self._wants_x else None

    def _forward(self) -> None:
        with torch.enable_grad():
            self._y = self._run(self._x, self._context)
        self._held("y", self._y)

    def _backward(self) -> None:
        grads = torch.autograd.grad(self._y, [*self._trained, *[self._x] * self._wants_x], self._grad)
        del self._y
        if self._trained:
            torch._foreach_copy_(self._gradients, grads[: len(self._trained)])
        if self._wants_x:
            self._held("x", grads[-1])

    def _play(self, work: Callable[[], None]) -> None:
        """The first pass runs as it is, since kernels are compiled and tuned in it."""
        if self._recorder is None:
            work()
            return
        if not self._graphs:
            torch.cuda.empty_cache()  # graphs cannot use what is cached, nor free it
        if (key := (work.__name__, self._length, self._wants_x)) not in self._graphs:
            with torch.compiler.set_stance("fail_on_recompile"):
                self._graphs[key] = self._recorder.record(work)[0]
        self._graphs.move_to_end(key)
        self._graphs[key].replay()
        while work == self._backward and len(self._graphs) > MOST_GRAPHS:  # a pair at a time
            self._graphs.popitem(last=False)

    def _held(self, name: str, tensor: Tensor) -> Tensor:
        """A copy at an address that stays, padded with zeros."""
        if name not in self._buffers:
            self._buffers[name] = tensor.new_empty(self._most_tokens, *tensor.shape[1:])
        held = self._buffers[name][: self._length].detach()
        held[: len(tensor)], held[len(tensor) :] = tensor.detach(), 0
        return held

    def _held_boundaries(self, given: Boundaries) -> Boundaries:
        """The host is told of one group with a shared prefix, which holds for any, and leaves all to the device."""
        positions, until, start = (self._held(name, getattr(given, name)) for name in Boundaries._fields[:3])
        tokens = len(given.positions)
        torch.add(torch.arange(tokens, self._length, out=start[tokens:]), 1, out=until[tokens:])  # padding sees itself
        return Boundaries(positions, until, start, torch.tensor([0, self._length]).int(), torch.tensor(True))


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, x: Tensor, _: Tensor) -> Tensor:
        ctx.replay = replay
        return replay.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, ctx.replay.backward(grad), None

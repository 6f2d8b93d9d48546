"""A stage's weights in a few sums, from which follow their memory and their traffic under any dp, cp, ep and ZeRO."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vlm.models.model import AnyModel
from vlm.models.trainable import part_of
from vlm.nn.experts import GroupedLinear
from vlm.nn.parameters import Declared, declared
from vlm.recipe.schema import ParallelSection


class Unit(NamedTuple):
    """What FSDP gathers at once, before `ep` divides it."""

    trained: float = 0  # entries, outside the routed experts
    frozen: float = 0  # bytes
    trained_experts: float = 0
    frozen_experts: float = 0

    def kinds(self, layout: ParallelSection) -> Iterator[tuple[float, float, int]]:
        """A rank's trained entries and frozen bytes, and how many ranks compute with those same ones."""
        yield self.trained, self.frozen, layout.replicas
        yield self.trained_experts / layout.ep, self.frozen_experts / layout.ep, layout.replicas // layout.ep


class Gathered(NamedTuple):
    """The bytes that FSDP holds whole for a while, at three moments of a backward pass."""

    at_loss: float
    in_block: float
    at_end: float


@dataclass(frozen=True)
class Tally:
    blocks: tuple[tuple[Unit, int], ...]  # each kind, with its number
    rest: Unit
    frozen_tower: float  # bytes, which are never sharded
    working: int  # the bytes of an entry that is computed with
    precise: int  # and of one in the optimizer

    @classmethod
    def of(cls, model: AnyModel, working: int, precise: int) -> "Tally":
        def stored(each: Declared) -> int:
            tensor = each.tensor
            return tensor.numel() * (working if tensor.is_floating_point() else tensor.element_size())

        def unit(members: Iterable[Declared]) -> Unit:
            sums = [0] * len(Unit._fields)
            for each in members:
                trains, is_expert = each.tensor.requires_grad, isinstance(each.layer, GroupedLinear)
                sums[2 * is_expert + (not trains)] += each.ep.size * (each.tensor.numel() if trains else stored(each))
            return Unit(*sums)

        tensors = declared(model)
        tower = {name for name in tensors if part_of(name) == "vision" and not model.trains_tower}
        rest = {id(each.tensor): each for name, each in tensors.items() if name not in tower}
        blocks = Counter(
            unit(rest.pop(id(each)) for each in block.parameters() if id(each) in rest) for block in model.blocks()
        )
        return cls(tuple(blocks.items()), unit(rest.values()), sum(stored(tensors[n]) for n in tower), working, precise)

    def whole(self, layout: ParallelSection) -> float:
        """The bytes that a rank computes with, once ZeRO has gathered them."""
        kinds = ((count, *kind) for unit, count in (*self.blocks, (self.rest, 1)) for kind in unit.kinds(layout))
        return self.frozen_tower + sum(count * (self.working * trained + frozen) for count, trained, frozen, _ in kinds)

    def state(self, layout: ParallelSection, offloads: bool) -> dict[str, float]:
        """The bytes that a rank holds throughout, by name."""
        zero = _saving_stage(layout)
        weights, gradients, optimizer = self.frozen_tower, 0.0, 0.0
        for unit, count in (*self.blocks, (self.rest, 1)):
            for trained, frozen, copies in unit.kinds(layout):
                master = (not offloads) * trained * self.precise / (copies if zero else 1)
                has_copy = zero < 3 and (self.working != self.precise or layout.replicas > 1)  # to compute with
                weights += count * (frozen / (copies if zero == 3 else 1) + master + has_copy * trained * self.working)
                gradients += count * trained * self.precise / (copies if zero >= 2 else 1)
                optimizer += count * 2 * master
        return {"weights": weights, "gradients": gradients, "optimizer": optimizer}

    def gathered(self, layout: ParallelSection) -> Gathered:
        zero = _saving_stage(layout)

        def sizes(unit: Unit) -> tuple[float, float, float]:
            """Its weights, their gradients, and the buffer in which those are summed over the ranks."""
            kinds = [*unit.kinds(layout)]
            trained = (zero >= 2 or layout.replicas > 1) * sum(each[0] for each in kinds)
            frozen = sum(size for _, size, copies in kinds if copies > 1)
            return (zero == 3) * (trained * self.working + frozen), trained * self.working, trained * self.precise

        weights, gradients, buffer = max((sizes(unit) for unit, _ in self.blocks), key=sum, default=(0, 0, 0))
        rest_weights, rest_gradients, rest_buffer = sizes(self.rest)
        if zero < 2:  # only the last micro-batch sums, or a pipeline after it
            return Gathered(0, gradients + (layout.pp == 1) * buffer, max(buffer, rest_buffer))
        # While a block is at work, the next one's weights arrive and the last one's gradients leave.
        in_block = rest_weights + rest_gradients / 2 + 2 * weights + gradients + buffer
        return Gathered(rest_weights, in_block, rest_gradients + max(rest_buffer, rest_weights + buffer))

    def traffic(self, layout: ParallelSection, batches: int) -> float:
        """The bytes that a rank sends for ZeRO in a step of so many micro-batches."""
        zero, rounds = layout.zero, batches if layout.pp == 1 else 1
        total = 0.0
        # What is outside the blocks stays gathered from the forward pass to the backward pass.
        for unit, count, passes in (*((*each, 1 + (layout.pp == 1)) for each in self.blocks), (self.rest, 1, 1)):
            for trained, frozen, copies in unit.kinds(layout):
                gathers = trained * self.working * (zero > 0)
                gathers = (gathers + frozen) * passes * rounds if zero == 3 else gathers
                sums = trained * self.precise * {0: 2, 1: 1}.get(zero, rounds)
                total += count * (gathers + sums) * (copies - 1) / copies
        return total


def _saving_stage(layout: ParallelSection) -> int:
    """The ZeRO stage whose memory a layout needs. A pipeline keeps weights and gradients whole."""
    return min(layout.zero, 1) if layout.pp > 1 else layout.zero

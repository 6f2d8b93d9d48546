"""What training asks of a model, on our modules or on those of transformers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from torch import Tensor, nn

from vlm.batch import Batch, Head
from vlm.errors import InputError, did_you_mean
from vlm.nn.experts import GroupedLinear
from vlm.nn.linear import Linear
from vlm.nn.parameters import declared
from vlm.parallel.stage import Stage
from vlm.recipe.schema import Lora

Adaptable = Linear | GroupedLinear
Forward = Callable[..., Tensor]
BatchLoss = Callable[[Head, Tensor, Batch], Tensor]  # is given the hidden states at the batch's rows


def summed_cross_entropy(head: Head, hidden: Tensor, batch: Batch) -> Tensor:
    return head.loss(hidden, batch.targets, 0.0)


class Stack(NamedTuple):
    """Equal blocks, as a plan of memory sees them. Sizes are in entries for one of their own tokens."""

    blocks: int  # those that a backward pass goes through
    width: float  # of the stream that a rank holds
    kept: float  # by one block for that pass
    tokens: float = 1.0  # for one token of the sample


class Trainable(nn.Module, ABC):
    """Built on the meta device. The names of its tensors begin with their part: `vision`, `projector` or `language`."""

    lora: Lora | None
    stage: Stage
    trains_tower: bool

    @abstractmethod
    def forward(self, batch: Batch, stream: Tensor | None = None, loss: BatchLoss = summed_cross_entropy) -> Tensor:
        """The batch's loss. Earlier stages return the `stream` that the next one takes."""

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """The units that are sharded one by one."""

    @abstractmethod
    def decoder_blocks(self) -> list[nn.Module]: ...

    @abstractmethod
    def set_recomputation(self, recompute: bool) -> None: ...

    @abstractmethod
    def compile_blocks(self, compiler: Callable[..., Forward]) -> None:
        """`compiler` is torch.compile with the options of this run."""

    @abstractmethod
    def stacks(self, keeps_inputs: bool) -> list[Stack]:
        """`keeps_inputs` says that even a frozen layer holds on to its input."""

    def adaptable(self) -> dict[str, Adaptable]:
        """The layers that can take an adapter, by name."""
        layers = {name.rpartition(".")[0]: each.layer for name, each in declared(self).items()}
        return {name: layer for name, layer in layers.items() if isinstance(layer, Adaptable)}

    def linears(self) -> dict[str, Linear]:
        """Our linear layers, by name."""
        return {name: layer for name, layer in self.adaptable().items() if isinstance(layer, Linear)}

    def decoder_linears(self) -> dict[str, Linear]:
        inside = {module for block in self.decoder_blocks() for module in block.modules()}
        return {name: layer for name, layer in self.linears().items() if layer in inside}

    def redeclare(self) -> None:
        """After its layers have been given other tensors."""

    def freeze(self, parts: Collection[str]) -> None:
        """Stops these parts' own weights from training, and those of every part with adapters."""
        frozen, self.trains_tower = {*parts, *(self.lora.parts if self.lora else ())}, False
        for name, each in declared(self).items():
            trains = not (each.is_buffer or each.spec.packs) and (
                is_adapter(name) or (part_of(name) not in frozen and self._can_train(name))
            )
            each.tensor.requires_grad_(trains)
            self.trains_tower |= trains and part_of(name) == "vision"

    def count_parameters(self, trainable: bool = False) -> dict[str, int]:
        """By part, at their logical sizes, with a tied weight once."""
        counts: dict[str, int] = {}
        for name, each in declared(self).items():
            counted = not each.is_buffer and (each.tensor.requires_grad or not trainable)
            counts[part_of(name)] = counts.get(part_of(name), 0) + counted * each.spec.count
        return counts

    def _can_train(self, name: str) -> bool:
        return True


def part_of(name: str) -> str:
    return name.partition(".")[0]


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def adapt(linears: Iterable[tuple[str, Adaptable]], lora: Lora, has_tower: bool, is_whole: bool = True) -> None:
    """Gives adapters to those layers, named with their part, that the recipe asks for."""
    offered = [(name.rpartition(".")[2], linear) for name, linear in linears if part_of(name) in lora.parts]
    names = {name for name, _ in offered}
    if is_whole and "vision" in lora.parts and not has_tower:
        raise InputError("train.lora.parts names vision, but the model has no tower. Remove it from the list.")
    if is_whole and not offered:
        raise InputError("This model's blocks have no linear layer that takes an adapter. Remove train.lora.")
    if is_whole and (unknown := sorted(set(lora.targets or ()) - names)):
        raise InputError(f"train.lora.targets: no layer is named {unknown[0]}. {did_you_mean(unknown[0], names)}")
    for name, linear in offered:
        if lora.targets is None or name in lora.targets:
            linear.adapt(lora.rank, lora.scale)

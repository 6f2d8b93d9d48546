"""Parameters that know their logical shape, their initial value, and which shard of them this rank holds.

A split dimension is padded with zeros until every rank has the same number of whole heads or channels. Padding gets no
gradient, so it stays zero, and it never reaches a file: everything outside the model deals in `Shard`s.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Generator, Tensor, nn
from torch.distributed.tensor import DTensor

from vlm.parallel.group import Group
from vlm.parallel.tensor import ALONE, TensorParallel
from vlm.parallel.world import FSDP_DIMENSION

# Each fills a whole fp32 tensor, so that the result cannot depend on the layout.
Init = Callable[[Tensor, Generator], Tensor]


def normal(std: float) -> Init:
    return lambda tensor, generator: tensor.normal_(0, std, generator=generator)


def uniform(bound: float) -> Init:
    return lambda tensor, generator: tensor.uniform_(-bound, bound, generator=generator)


def constant(value: float) -> Init:
    return lambda tensor, _: tensor.fill_(value)


zeros = constant(0)
ones = constant(1)


@dataclass(frozen=True)
class Rate:
    """A unit-scaled parameter's peak rate: a `share` of the recipe's, or a `fixed` one."""

    share: float = 0.0
    fixed: float = 0.0


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    init: Init
    split: int | None = None  # the dimension that tensor parallelism divides
    unit: int = 1  # entries of that dimension that stay together, such as a head
    decays: bool = False
    full_precision: bool = False  # stays fp32 when the rest is bf16
    rate: Rate | None = None  # if it is not the recipe's
    packs: int = 0  # if it is a vector of bytes, how many weights those stand for

    @property
    def count(self) -> int:
        """Of its parameters."""
        return self.packs or math.prod(self.shape)

    def dtype(self, usual: torch.dtype) -> torch.dtype:
        """In a model whose other tensors have the `usual` one."""
        return torch.uint8 if self.packs else torch.float32 if self.full_precision else usual

    def local_shape(self, tp: TensorParallel, ep: Group = ALONE) -> tuple[int, ...]:
        """`ep` divides the first dimension, which is then the experts."""
        shape = [size if dim else size // ep.size for dim, size in enumerate(self.shape)]
        if self.split is not None:
            shape[self.split] = tp.share_of(math.ceil(shape[self.split] / self.unit)) * self.unit
        return tuple(shape)

    def draw(self, name: str, seed: int) -> Tensor:
        """The whole initial value, on the host. It follows from the name and the seed alone."""
        digest = hashlib.blake2b(f"{seed} {name}".encode(), digest_size=7).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
        return self.init(torch.empty(self.shape, device="cpu"), generator)


@dataclass(frozen=True)
class Shard:
    """`tensor` is a view of this rank's storage, and holds `whole[region]`. It may be empty."""

    tensor: Tensor
    region: tuple[slice, ...]
    spec: Spec

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the whole."""
        return self.spec.shape


class Layer(nn.Module):
    """A module whose own tensors are declared by `Spec`. They start on the meta device."""

    def __init__(self, tp: TensorParallel = ALONE) -> None:
        super().__init__()
        self.tp = tp
        self.ep: Group = ALONE
        self.specs: dict[str, Spec] = {}

    def declare(self, name: str, spec: Spec, *, buffer: bool = False) -> None:
        self.specs[name] = spec
        tensor = torch.empty(spec.local_shape(self.tp, self.ep), dtype=spec.dtype(torch.float32), device="meta")
        if buffer:
            self.register_buffer(name, tensor)
        else:
            setattr(self, name, nn.Parameter(tensor, requires_grad=not spec.packs))


def local(tensor: Tensor) -> Tensor:
    """What layers compute on. DTensor's dispatch costs three times as much, and shuts Triton kernels out."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass(frozen=True)
class Declared:
    """A handle on one parameter or buffer, which engines may replace."""

    layer: nn.Module
    attribute: str
    spec: Spec
    tp: TensorParallel
    ep: Group = ALONE

    @property
    def tensor(self) -> Tensor:
        return getattr(self.layer, self.attribute)

    @property
    def is_buffer(self) -> bool:
        return not isinstance(self.tensor, nn.Parameter)

    @property
    def is_fsdp_sharded(self) -> bool:
        return isinstance(self.tensor, DTensor) and FSDP_DIMENSION in (self.tensor.device_mesh.mesh_dim_names or ())

    def replace(self, tensor: Tensor) -> None:
        value = tensor if self.is_buffer else nn.Parameter(tensor, self.tensor.requires_grad)
        setattr(self.layer, self.attribute, value)

    def shard(self, like: Tensor | None = None) -> Shard:
        """This rank's shard of the tensor, or of one laid out `like` it, such as its gradient."""
        spec, tp = self.spec, self.tp
        storage = local((self.tensor if like is None else like).detach())
        local_shape = spec.local_shape(tp, self.ep)
        starts = [tp.rank * size if dim == spec.split else 0 for dim, size in enumerate(local_shape)]
        if self.ep.size > 1:
            starts[0] += self.ep.rank * local_shape[0]
        if isinstance(self.tensor, DTensor) and self.is_fsdp_sharded:
            mesh = self.tensor.device_mesh
            along = cast(tuple[str, ...], mesh.mesh_dim_names).index(FSDP_DIMENSION)
            dim = cast(Any, self.tensor.placements[along]).dim
            starts[dim] += mesh.get_local_rank(along) * math.ceil(local_shape[dim] / mesh.size(along))
        bounds = zip(starts, storage.shape, spec.shape, strict=True)
        region = tuple(slice(min(start, whole), min(start + size, whole)) for start, size, whole in bounds)
        return Shard(storage[tuple(slice(part.stop - part.start) for part in region)], region, spec)


def declared(model: nn.Module) -> dict[str, Declared]:
    """Every parameter and buffer by its canonical name, which is the same on every layout.

    A model whose modules are not ours lists its own `declarations`.
    """
    if "declarations" in vars(model):
        return dict(vars(model)["declarations"])
    return {
        f"{path}.{attribute}".lstrip("."): Declared(layer, attribute, spec, layer.tp, layer.ep)
        for path, layer in model.named_modules()
        if isinstance(layer, Layer)
        for attribute, spec in layer.specs.items()
    }


def shards(model: nn.Module) -> dict[str, Shard]:
    return {name: each.shard() for name, each in declared(model).items()}


def materialize(model: nn.Module, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> None:
    """Gives zeroed storage to a model that no engine has sharded."""
    for each in declared(model).values():
        each.replace(torch.zeros(each.tensor.shape, device=device, dtype=each.spec.dtype(dtype)))

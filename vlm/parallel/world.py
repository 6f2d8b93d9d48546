"""This rank's place among the others, and the few things that all of them do together."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from vlm.errors import InputError, RunError
from vlm.parallel.context import ContextParallel
from vlm.parallel.group import Group
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.schema import ParallelSection

FSDP_DIMENSION = "shard"
T = TypeVar("T")

# A dead rank closes its sockets and is noticed at once. This only bounds the wait for a slow one, such as the leader
# while it writes a large model.
HOST_PATIENCE = timedelta(hours=6)
# In the first step, stages compile one after another, and NCCL would give up on the wait after ten minutes.
PIPELINE_PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class World:
    """The mesh is (pp, replicate, shard, tp). Data-parallel ranks replicate under ZeRO 0 and shard otherwise.

    Context-parallel ranks also hold the same weights and see different tokens, so here `dp` counts each of them.
    Experts have a mesh of their own over the same ranks, in which `ep` has been taken out of the data-parallel ones.
    """

    mesh: DeviceMesh
    expert_mesh: DeviceMesh
    device: torch.device
    tp: TensorParallel
    ep: Group
    cp: ContextParallel
    hosts: dist.ProcessGroup  # all ranks over gloo, for words that must not wait for the GPU
    hardware: str  # the names of all ranks' devices, each once

    @classmethod
    def form(cls, layout: ParallelSection, device: torch.device) -> "World":
        dp = dist.get_world_size() // (layout.pp * layout.tp)

        def new_mesh(copies: int, **inner: int) -> DeviceMesh:
            replicate, shard = (1, copies) if layout.zero else (copies, 1)
            sizes = {"pp": layout.pp, "replicate": replicate, FSDP_DIMENSION: shard, **inner, "tp": layout.tp}
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        mesh = expert_mesh = new_mesh(dp)
        tp, ep = TensorParallel.over(mesh.get_group("tp"), sequence=layout.sequence_parallel), Group()
        if layout.ep > 1:
            expert_mesh = new_mesh(dp // layout.ep, ep=layout.ep)
            ep = Group.over(expert_mesh.get_group("ep"))
        cp = ContextParallel()
        if layout.cp > 1:
            cp = ContextParallel.over(new_mesh(dp // layout.cp, cp=layout.cp).get_group("cp"))
        world = cls(mesh, expert_mesh, device, tp, ep, cp, host_group(), device_name(device))
        return replace(world, hardware=", ".join(sorted(set(world.gather(world.hardware)))))

    @property
    def size(self) -> int:
        return self.mesh.size()

    @property
    def is_leader(self) -> bool:
        return self.mesh.get_rank() == 0

    @cached_property
    def dp(self) -> int:
        return self.ranks_along("replicate") * self.ranks_along(FSDP_DIMENSION)

    @cached_property
    def dp_rank(self) -> int:
        return self.rank_along("replicate") + self.rank_along(FSDP_DIMENSION)  # one of the two is 0

    @cached_property
    def dp_group(self) -> dist.ProcessGroup:
        return self.mesh.get_group("replicate" if self.ranks_along("replicate") > 1 else FSDP_DIMENSION)

    def ranks_along(self, dimension: str) -> int:
        return self.mesh.get_group(dimension).size()

    def rank_along(self, dimension: str) -> int:
        return self.mesh.get_local_rank(dimension)

    def sum(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value)
        return value

    def sum_of_batches(self, value: Tensor) -> Tensor:
        """For a result that all tensor- and context-parallel ranks of a micro-batch have alike."""
        return self.sum(value * (self.tp.rank == self.cp.rank == 0))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def first(self, value: T | None) -> T | None:
        """The lowest rank's value that is not None. Cheap when there is none, so it can run at every step."""
        has_one = torch.tensor(int(value is not None))
        if self.size > 1:
            dist.all_reduce(has_one, group=self.hosts)
        return next(each for each in self.gather(value) if each is not None) if has_one else None

    def on_leader(self, action: Callable[[], T]) -> T:
        """Runs on the first rank alone. All ranks get its result, or raise its refusal."""
        outcome: Any = None
        if self.is_leader:
            try:
                outcome = action()
            except (InputError, RunError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, InputError | RunError):
            raise outcome
        return outcome


def host_group() -> dist.ProcessGroup:
    group = dist.new_group(backend="gloo", timeout=HOST_PATIENCE)
    assert isinstance(group, dist.ProcessGroup)
    return group


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def own_device() -> torch.device:
    """This rank's GPU if there is any, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Slurm may show each task only its own GPU.
    gpus = torch.cuda.device_count()
    index = int(os.environ.get("LOCAL_RANK", 0)) if gpus > 1 else 0
    if index >= gpus:
        raise InputError(f"The launcher started more ranks on this machine than its {gpus} GPUs. Start one for each.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def joined(layout: ParallelSection, store: dist.Store | None = None) -> Iterator[World]:
    """Joins the ranks that the environment describes. Without RANK there, this process is a world of one."""
    device = own_device()
    if dist.is_initialized():
        yield World.form(layout, device)
        return
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    backend = "cuda:nccl,cpu:gloo" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    with ExitStack() as stack:
        if size == 1:  # Windows has no HashStore
            folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            store = dist.FileStore(str(Path(folder) / "store"), 1)
        patience = PIPELINE_PATIENCE if layout.pp > 1 else None
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=patience)
        try:
            yield World.form(layout, device)
        except BaseException:
            if size == 1:  # with more, the others may be stuck in a collective that a teardown would wait for
                dist.destroy_process_group()
            raise
        dist.destroy_process_group()

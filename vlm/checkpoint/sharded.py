"""Writes the ranks' pieces through torch.distributed.checkpoint, as safetensors that note each chunk's offsets."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData, WriteItem, WriteItemType

from vlm.checkpoint.lazy import Shape
from vlm.checkpoint.saved import gather
from vlm.checkpoint.tensor_files import group_into_shards
from vlm.parallel.parameters import Piece


def divide(pieces: Mapping[str, Piece], group: dist.ProcessGroup | None) -> tuple[list[str], dict[str, Shape]]:
    """The pieces that this rank writes, and the shapes of all ranks' tensors.

    A slab that several ranks hold goes to the one with the least to write. That is settled before anything is
    copied to the host, so that replicas cost no memory there.
    """
    held = [
        (name, piece.shape, tuple((span.start, span.stop) for span in piece.region), piece.tensor.nbytes)
        for name, piece in pieces.items()
        if piece.tensor.numel()
    ]
    holders: dict[tuple[str, Shape, Any, int], list[int]] = {}
    everyone = gather(held, group)
    for rank, slabs in enumerate(everyone):
        for slab in slabs:
            holders.setdefault(slab, []).append(rank)

    me, load, mine = 0 if group is None else group.rank(), [0] * len(everyone), []
    for (name, _, _, size), ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -item[0][3])):
        writer = min(ranks, key=load.__getitem__)
        load[writer] += size
        if writer == me:
            mine.append(name)
    return mine, {name: shape for name, shape, _, _ in holders}


def write_pieces(pieces: Mapping[str, Piece], folder: Path, group: dist.ProcessGroup | None) -> list[Path]:
    """Writes pieces that are on the host, and returns this rank's files. If one rank fails, all raise OSError."""
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    writer.per_thread_copy_ahead = 0  # or each rank's thread would open a context on the first GPU
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        dcp.save({}, storage_writer=writer, planner=_Planner(pieces), process_group=group, no_dist=group is None)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        raise OSError(str(cause)) from cause
    return sorted(folder.glob(f"shard-{1 if group is None else group.rank() + 1:05d}-*.safetensors"))


class _Planner(SavePlanner):
    """Pieces know their offsets and have been divided already, so there is nothing left to infer."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        self.pieces = pieces

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, piece in self.pieces.items():
            offsets = torch.Size(span.start for span in piece.region)
            chunk = ChunkStorageMetadata(offsets, piece.tensor.shape)
            data = TensorWriteData(chunk, TensorProperties(piece.tensor.dtype), torch.Size(piece.shape))
            items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        # The writer serialises a whole file in memory, so files are kept small.
        shards = group_into_shards({name: piece.tensor.nbytes for name, piece in self.pieces.items()})
        files = {name: number for number, names in enumerate(shards, start=1) for name in names}
        return replace(new_plan, storage_data={**new_plan.storage_data, "fqn_to_index_mapping": files})

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.pieces[write_item.index.fqn].tensor

"""What a rank sends in a step, and a guess at the step's time, which only ranks layouts."""

import math
from typing import NamedTuple

from vlm.models.language.config import DecoderConfig
from vlm.parallel.context import ContextParallel
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.schema import ParallelSection
from vlm.train.footprint import Footprint

RANKS_OF_A_MACHINE = 8
# Round figures for one GPU of a cluster of H100s, in a second.
OPERATIONS, INSIDE_A_MACHINE, BETWEEN_MACHINES = 400e12, 200e9, 40e9
BATCH_COST = 2400  # of going through a byte of weights and its gradients for a micro-batch, in operations
NARROWING = 0.1  # of the time, for each halving of the heads that a rank has


class Load(NamedTuple):
    """Of one rank in a step."""

    tokens: float
    batches: int
    recompute: bool

    @classmethod
    def of(cls, layout: ParallelSection, tokens: float, samples: int, budget: int, recompute: bool) -> "Load":
        """For a step of so many tokens and samples."""
        own = tokens / samples * math.ceil(samples / (layout.dp or 1))
        batches = max(layout.pp, math.ceil(own / budget))
        return cls((own if layout.pp == 1 else batches * budget) / layout.cp, batches, recompute)


def traffic(stage: Footprint, load: Load) -> dict[str, float]:
    """In bytes, by the key that causes it, where routers use their experts evenly."""
    layout, decoder = stage.layout, stage.decoder
    sent = {"dp": stage.tally.traffic(layout, load.batches)}
    if isinstance(decoder, DecoderConfig):
        blocks, again = stage.stage.blocks, load.recompute
        # A branch's sum is a gather and a scatter in each pass. Recomputation stops short of the block's last.
        branches = 1 + bool(decoder.mlp_width or decoder.experts)
        repeated = again * (2 * branches - 2 + layout.sequence_parallel)
        ends = (stage.stage.first * (2 + layout.sequence_parallel)) + 2 * stage.stage.last
        sparse = len(set(blocks) & set(decoder.sparse_blocks))
        entries = {
            "tp": (len(blocks) * (4 * branches + repeated) + ends) * decoder.width,
            "cp": sum(_traded(decoder, decoder.mixers[index], layout) for index in blocks) * (2 + again),
            "ep": sparse * decoder.experts.top_k * decoder.width * (4 + again) if decoder.experts else 0,
        }
        for key, count in entries.items():
            sent[key] = load.tokens * count * stage.tally.working * (1 - 1 / getattr(layout, key))
        sent["pp"] = load.tokens * stage.stream
    return {key: size for key, size in sent.items() if size}


def seconds(stage: Footprint, load: Load) -> float:
    layout, sent = stage.layout, traffic(stage, load)
    spans = {"tp": 1, "cp": layout.cp, "ep": layout.ep, "dp": layout.replicas, "pp": layout.replicas * layout.pp}
    waits = {
        key: size / (INSIDE_A_MACHINE if spans[key] * layout.tp <= RANKS_OF_A_MACHINE else BETWEEN_MACHINES)
        for key, size in sent.items()
    }
    work = (stage.operations * load.tokens + BATCH_COST * stage.tally.whole(layout) * load.batches) / OPERATIONS
    work *= (1 + load.recompute / 3) * (1 + NARROWING * math.log2(layout.tp * layout.cp))
    zero = waits.pop("dp", 0.0)
    hidden = min(zero, work) * 3 / 4 if layout.zero >= 2 and layout.pp == 1 else 0.0  # behind the next block's work
    return (work + sum(waits.values())) * (1 + (layout.pp - 1) / load.batches) + zero - hidden


def _traded(decoder: DecoderConfig, mixer: str, layout: ParallelSection) -> float:
    """The entries of a token that go into a mixer's heads and come out. Only attention's are exact."""
    if mixer != "a":
        return 8 * decoder.width / layout.tp
    keys, group = TensorParallel(layout.tp).share_of(decoder.key_heads), decoder.heads // decoder.key_heads
    cp = ContextParallel(layout.cp)
    heads = cp.share_of(keys * group) + cp.share_of(keys * cp.key_copies(keys, group))
    return 2 * heads * cp.size * decoder.head_width

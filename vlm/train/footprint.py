"""The memory that one rank needs to train, from the shapes alone."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from vlm.kernels.loss import LOGITS_IN_A_CHUNK
from vlm.models.model import AnyModel, Model
from vlm.models.trainable import Stack
from vlm.parallel.stage import Stage
from vlm.recipe.schema import ParallelSection
from vlm.train.compilation import is_worth_compiling
from vlm.train.job import Job, outline
from vlm.train.pipeline import multiplications
from vlm.train.sharding import compute_dtype
from vlm.train.tally import Gathered, Tally

GIB = 1 << 30
# A step of samples with unequal lengths may be this much longer than the first, once it is padded.
UNEVENNESS = 1.25
# Blocks that are not compiled keep this much more, of what lies between their products.
UNCOMPILED = 1.7
# Our own attention blocks, with their Triton kernels, keep only the activation's result besides.
UNCOMPILED_ON_KERNELS = 1.25
# In float8 a block also keeps some of its casts.
WITH_CASTS = 1.07
# But where its weights train, it keeps the casts of their inputs in place of those.
ONLY_CASTS = 0.9
# A block that runs again holds what it keeps, and the gradients of about half of that.
AT_WORK = 1.5
# On what grows with the tokens, when a micro-batch's size is chosen.
MARGIN = 1.1


class Device(NamedTuple):
    kind: str  # cpu or cuda
    has_triton: bool
    memory: float  # all the bytes that a rank could get

    @property
    def capacity(self) -> float:
        """Those that it plans with. The rest is for the allocator's gaps, and on a CPU for everything else."""
        return self.memory * (0.95 if self.kind == "cuda" else 0.7)


class Activations(NamedTuple):
    """In bytes for one token."""

    kept: float  # until the backward pass
    block: float  # by the one that is at work in that pass
    tower: float  # while a frozen one runs, before anything is kept


@dataclass(frozen=True)
class Footprint:
    """Of one stage. It holds for any `layout` with the same tp and pp."""

    layout: ParallelSection
    decoder: object  # its config
    stage: Stage
    tally: Tally
    operations: float  # for one token
    is_gpu: bool
    caches: dict[str, float]  # by name
    activations: dict[bool, Activations]  # by whether blocks recompute
    logits: float  # for one token
    logits_chunk: float
    head: float  # what else the loss needs for a moment
    has_rollouts: bool
    stream: float  # a pipeline's buffers, for one token
    pipelined: float  # the tokens of a step, on all ranks; none without a pipeline

    @cached_property
    def state(self) -> dict[str, float]:
        """What does not grow with a micro-batch, by name."""
        return self.tally.state(self.layout, offloads=self.layout.offload and self.is_gpu) | self.caches

    @cached_property
    def gathered(self) -> Gathered:
        return self.tally.gathered(self.layout)

    @cached_property
    def step_tokens(self) -> float:
        """That pass through this rank."""
        return self.pipelined / self.layout.replicas

    def parts(self, tokens: float, recompute: bool) -> dict[str, float]:
        """The bytes at the peak, with micro-batches of so many tokens."""
        layout, each = self.layout, self.activations[recompute]
        tokens /= layout.cp
        in_flight = (1 + self.stage.later) * tokens
        if layout.pp > 1 and layout.schedule == "afab":
            in_flight = layout.pp * tokens + self.step_tokens
        kept = each.kept * in_flight
        loss = self.head + min(self.logits * tokens, self.logits_chunk)
        # ZeRO 3 gathers all weights for rollouts, before anything is kept.
        rollouts = self.tally.whole(layout) if self.has_rollouts and layout.zero == 3 and layout.replicas > 1 else 0
        moments = [
            (self.gathered.at_loss, kept, max(loss, (each.tower - each.kept) * tokens, rollouts - kept)),
            (self.gathered.in_block, kept, each.block * tokens),
            (self.gathered.at_end, 0, 0),
        ]
        parts = dict(zip(("gathered shards", "activations", "temporaries"), max(moments, key=sum), strict=True))
        parts["pipeline buffers"] = self.stream * (self.step_tokens + layout.pp * tokens)
        return {name: size for name, size in (self.state | parts).items() if size}

    def peak(self, tokens: int, recompute: bool, margin: float = 1.0) -> float:
        parts = self.parts(tokens, recompute)
        fixed = sum(self.state.values()) + parts.get("gathered shards", 0)
        return fixed + margin * (sum(parts.values()) - fixed)

    def spare(self, capacity: float) -> float:
        """Between two steps, when there are no activations."""
        return capacity - sum(self.state.values()) - self.step_tokens * self.stream


def tokens_that_fit(stages: list[Footprint], capacity: float, recompute: bool) -> int:
    def peak(tokens: int) -> float:
        return max(each.peak(tokens, recompute, MARGIN) for each in stages)

    return 0 if peak(1) > capacity else bisect_right(range(1, 1 << 30), capacity, key=peak)


def footprint(job: Job, model: AnyModel, device: Device, tokens: int | None = None) -> Footprint:
    """For a rank's share of the model, before it has storage. `tokens` is `job.step_tokens`, if that is at hand."""
    train, layout, decoder = job.recipe.train, job.recipe.parallel, job.source.config.language
    size, in_float8 = compute_dtype(job.recipe).itemsize, train.precision == "fp8"
    is_compiled = device.has_triton and is_worth_compiling(job)
    stacks = model.stacks(keeps_inputs=layout.engine == "deepspeed" and layout.zero == 3)
    is_lean = isinstance(model, Model) and model.config.language.is_dense_attention and not model.trains_tower
    loose = UNCOMPILED_ON_KERNELS if is_lean and device.has_triton else UNCOMPILED
    for_float8 = ONLY_CASTS if is_lean and train.trains_decoder else WITH_CASTS
    entry = size * (1 if is_compiled else loose) * (for_float8 if in_float8 else 1)

    matrices = (each for block in model.decoder_blocks() for each in block.parameters() if each.dim() == 2)
    casts = sum(each.numel() for each in matrices) if in_float8 else 0
    columns = decoder.vocabulary / layout.tp
    has_table = model.stage.first or model.stage.last
    # float8 casts the logits twice over, and the plain loss makes copies of them in fp32.
    logit = model.stage.last * (size + 2 * in_float8 + 8 * (not device.has_triton))
    return Footprint(
        layout,
        decoder,
        model.stage,
        Tally.of(model, size, 4 if train.optimizer_state == "fp32" else 2),
        operations=2 * sum(map(multiplications, model.decoder_blocks())),
        is_gpu=device.kind == "cuda",
        caches={"feature cache": feature_cache_bytes(job, model, device.kind), "float8 weights": casts},
        activations={recompute: _activations(stacks, recompute, size, entry) for recompute in (False, True)},
        logits=logit * columns,
        logits_chunk=logit * LOGITS_IN_A_CHUNK[device.kind],
        head=(train.trains_decoder * 2 * size + in_float8) * columns * decoder.width * has_table,
        has_rollouts=train.objective == "grpo",
        stream=_stream_bytes(job, model),
        pipelined=min(UNEVENNESS * (tokens or job.step_tokens), job.most_tokens) if layout.pp > 1 else 0,
    )


def copied_for_answers(job: Job) -> int:
    """The parameters that a rank holds beside its share while it answers questions: all, unless its share is all."""
    is_copied = is_split(job.recipe.parallel)
    return sum(outline(job.recipe.train, job.source).count_parameters().values()) if is_copied else 0


def is_split(layout: ParallelSection) -> bool:
    is_sharded = layout.zero == 3 and (layout.replicas > 1 or layout.engine == "deepspeed")
    return is_sharded or layout.tp * layout.pp * layout.ep > 1


def feature_cache_bytes(job: Job, model: AnyModel, kind: str) -> int:
    """The recipe's limit, or less if that would hold the features even were every token an image's."""
    train, dataset = job.recipe.train, job.dataset
    # A GPU's memory is worth more than the few repeats within one epoch.
    repeats = kind == "cpu" or train.objective in ("dpo", "grpo") or job.steps > dataset.steps_per_epoch
    if not isinstance(model, Model) or model.vision is None or model.trains_tower or not repeats:
        return 0
    samples = dataset.steps_per_epoch * train.batch_size + len(dataset.validation)
    tiles = samples * (dataset.longest // model.config.tokens_per_tile)
    tower = model.vision.config
    tile_bytes = (tower.grid**2 + 1) * tower.width * tower.readouts * compute_dtype(job.recipe).itemsize
    return min(int(train.feature_cache_gib * GIB), tiles * tile_bytes)


def _activations(stacks: list[Stack], recompute: bool, size: int, entry: float) -> Activations:
    """A block's input has entries of `size` bytes, and what it keeps inside of `entry`."""
    kept = sum(each.tokens * each.blocks * (size * each.width if recompute else entry * each.kept) for each in stacks)
    block, tower = (
        max((each.tokens * each.kept for each in stacks if bool(each.blocks) == trains), default=0)
        for trains in (True, False)
    )
    return Activations(kept, entry * block * (AT_WORK if recompute else AT_WORK - 1), entry * tower)


def _stream_bytes(job: Job, model: AnyModel) -> float:
    """A stage receives its stream from the stage before, and its gradient from the one after."""
    if not isinstance(model, Model):
        return 0
    decoder, stage, tp = model.config.language, model.stage, model.language.tp
    size = 4 if decoder.residual_in_fp32 else compute_dtype(job.recipe).itemsize
    received, sent = map(model.config.stream_width, (stage.blocks.start, stage.blocks.stop))
    return ((not stage.first) * received + (not stage.last) * sent) * size / (tp.size if tp.sequence else 1)

"""The memory that one rank needs to train, from the shapes alone."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vlm.kernels.loss import LOGITS_IN_A_CHUNK
from vlm.models.model import AnyModel, Model
from vlm.models.trainable import Stack, part_of
from vlm.nn.parameters import declared
from vlm.train.compilation import is_worth_compiling
from vlm.train.job import Job, outline
from vlm.train.sharding import compute_dtype

GIB = 1 << 30
# A step of samples with unequal lengths may be this much longer than the first, once it is padded.
UNEVENNESS = 1.25
# Blocks that are not compiled keep this much more, of what lies between their products.
UNCOMPILED = 1.7
# In float8 a block also keeps some of its casts.
WITH_CASTS = 1.07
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
    state: dict[str, float]  # what does not grow with a micro-batch, by name
    activations: dict[bool, Activations]  # by whether blocks recompute
    logits: float  # for one token
    logits_chunk: float
    head: float  # what else the loss needs for a moment
    rollouts: float  # the weights that ZeRO 3 gathers for them, before anything is kept
    stream: float  # a pipeline's buffers, for one token
    step_tokens: float  # that pass through this stage; none without a pipeline
    stages: int
    holds_all_batches: bool
    cp: int  # ranks that divide a micro-batch's tokens

    def parts(self, tokens: float, recompute: bool) -> dict[str, float]:
        """The bytes at the peak, with micro-batches of so many tokens."""
        tokens /= self.cp
        each, in_flight = self.activations[recompute], self.stages * tokens
        kept = each.kept * (in_flight + self.step_tokens * self.holds_all_batches)
        loss = self.head + min(self.logits * tokens, self.logits_chunk)
        passing = max(loss, each.block * tokens, each.tower * tokens - each.kept * tokens, self.rollouts - kept)
        buffers = self.stream * (self.step_tokens + in_flight)
        parts = self.state | {"activations": kept, "temporaries": passing, "pipeline buffers": buffers}
        return {name: size for name, size in parts.items() if size}

    def peak(self, tokens: int, recompute: bool, margin: float = 1.0) -> float:
        state = sum(self.state.values())
        return state + margin * (sum(self.parts(tokens, recompute).values()) - state)

    def spare(self, capacity: float) -> float:
        """Between two steps, when there are no activations."""
        return capacity - sum(self.state.values()) - self.step_tokens * self.stream

    def tokens_that_fit(self, capacity: float, recompute: bool) -> int:
        return bisect_right(range(1, 1 << 30), capacity, key=lambda tokens: self.peak(tokens, recompute, MARGIN))


def footprint(job: Job, model: AnyModel, device: Device) -> Footprint:
    """For a rank's share of the model, before it has storage."""
    train, layout, decoder = job.recipe.train, job.recipe.parallel, job.source.config.language
    size, in_float8 = compute_dtype(job.recipe).itemsize, train.precision == "fp8"
    is_compiled = device.has_triton and is_worth_compiling(job)
    stacks = model.stacks(keeps_inputs=layout.engine == "deepspeed" and layout.zero == 3)
    entry = size * (1 if is_compiled else UNCOMPILED) * (WITH_CASTS if in_float8 else 1)

    state = _state(job, model, device) | {"feature cache": feature_cache_bytes(job, model, device.kind)}
    matrices = (each for block in model.decoder_blocks() for each in block.parameters() if each.dim() == 2)
    state["float8 weights"] = in_float8 * sum(each.numel() for each in matrices)
    columns = decoder.vocabulary / layout.tp
    trains_tables = "language" not in (*train.freeze, *(train.lora.parts if train.lora else ()))
    # float8 casts the logits twice over, and the plain loss makes copies of them in fp32.
    logit = model.stage.last * (size + 2 * in_float8 + 8 * (not device.has_triton))
    gathers = train.objective == "grpo" and layout.zero == 3 and layout.replicas > 1
    return Footprint(
        state,
        {recompute: _activations(stacks, recompute, entry) for recompute in (False, True)},
        logits=logit * columns,
        logits_chunk=logit * LOGITS_IN_A_CHUNK[device.kind],
        head=(trains_tables * 2 * size + in_float8) * columns * decoder.width,
        rollouts=gathers * sum(_stored(each, size) for each in model.parameters()),
        stream=_stream_bytes(job, model),
        step_tokens=_pipelined_tokens(job),
        stages=layout.pp,
        holds_all_batches=layout.schedule == "afab",
        cp=layout.cp,
    )


def copied_for_answers(job: Job) -> int:
    """The parameters that a rank holds beside its share while it answers questions: all, unless its share is all."""
    layout = job.recipe.parallel
    is_sharded = layout.zero == 3 and (layout.replicas > 1 or layout.engine == "deepspeed")
    is_split = is_sharded or layout.tp * layout.pp * layout.ep > 1
    return sum(outline(job.recipe.train, job.source).count_parameters().values()) if is_split else 0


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


def _state(job: Job, model: AnyModel, device: Device) -> dict[str, float]:
    train, layout, dp = job.recipe.train, job.recipe.parallel, job.recipe.parallel.replicas
    working, state = compute_dtype(job.recipe).itemsize, 4 if train.optimizer_state == "fp32" else 2
    zero = min(layout.zero, 1) if layout.pp > 1 else layout.zero  # a pipeline keeps weights and gradients whole
    moments, gradients, weights = (dp if zero >= stage else 1 for stage in (1, 2, 3))  # the shards of each

    tensors = {name: each.tensor for name, each in declared(model).items()}
    trained = sum(tensor.numel() for tensor in tensors.values() if tensor.requires_grad)
    frozen = sum(
        _stored(tensor, working) / (weights if part_of(name) != "vision" or model.trains_tower else 1)
        for name, tensor in tensors.items()
        if not tensor.requires_grad
    )
    on_device = not (layout.offload and device.kind == "cuda")
    has_copy = weights == 1 and (working != state or dp > 1)  # whole, to compute with

    # FSDP holds whole what is outside the blocks, the block at work and the next.
    def whole(tensor: Tensor) -> float:
        gradient = (gradients > 1) * tensor.requires_grad * state * tensor.numel()
        return (weights > 1) * _stored(tensor, working) + gradient

    blocks = [sum(map(whole, block.parameters())) for block in model.blocks()]
    return {
        "weights": frozen + trained * (on_device * state / moments + has_copy * working),
        "gradients": trained * state / gradients,
        "optimizer": trained * on_device * 2 * state / moments,
        "gathered shards": sum(map(whole, model.parameters())) - sum(blocks) + 2 * max(blocks, default=0),
    }


def _stored(tensor: Tensor, float_size: int) -> int:
    return tensor.numel() * (float_size if tensor.is_floating_point() else tensor.element_size())


def _activations(stacks: list[Stack], recompute: bool, entry: float) -> Activations:
    kept = sum(each.tokens * each.blocks * (each.width if recompute else each.kept) for each in stacks)
    block, tower = (
        max((each.tokens * each.kept for each in stacks if bool(each.blocks) == trains), default=0)
        for trains in (True, False)
    )
    return Activations(entry * kept, entry * block * (AT_WORK if recompute else AT_WORK - 1), entry * tower)


def _pipelined_tokens(job: Job) -> float:
    if job.recipe.parallel.pp == 1:
        return 0
    starts = (1, *(stage.start for stage in job.recipe.data.stages if stage.start <= job.steps))
    tokens = max(sum(len(each) + len(each.rejected or ()) for each in job.dataset.step(at)) for at in starts)
    return min(UNEVENNESS * tokens, job.most_tokens) / job.recipe.parallel.replicas


def _stream_bytes(job: Job, model: AnyModel) -> float:
    """A stage receives its stream from the stage before, and its gradient from the one after."""
    if not isinstance(model, Model):
        return 0
    decoder, stage, tp = model.config.language, model.stage, model.language.tp
    size = 4 if decoder.residual_in_fp32 else compute_dtype(job.recipe).itemsize
    received, sent = map(model.config.stream_width, (stage.blocks.start, stage.blocks.stop))
    return ((not stage.first) * received + (not stage.last) * sent) * size / (tp.size if tp.sequence else 1)

"""From a recipe to a job that is known to be sound. No weights load here."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import nn

from vlm.batch import Dataset
from vlm.console import log, warn_once
from vlm.data.dataset import open_dataset
from vlm.data.instructions import InstructionDataset
from vlm.data.processor.learned import Learned
from vlm.data.text import is_text
from vlm.errors import InputError
from vlm.evaluate.training import Scorer
from vlm.files import read_json
from vlm.kernels.attention import LARGEST_HEAD
from vlm.models.compose import NOUNS, as_started, base_named
from vlm.models.config import AnyConfig, ModelConfig
from vlm.models.families import FAMILIES
from vlm.models.language import DECODERS
from vlm.models.model import AnyModel, Model
from vlm.models.stock.config import StockConfig
from vlm.nn.linear import SMALLEST_FLOAT8_SIDE, Linear
from vlm.nn.parameters import declared
from vlm.parallel.context import ContextParallel
from vlm.parallel.group import Group
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.ignored import ignored_keys
from vlm.recipe.load import load_recipe
from vlm.recipe.paths import RUN_MARK
from vlm.recipe.schedule import schedule_faults
from vlm.recipe.schema import ModelSection, ParallelSection, Recipe, TrainSection
from vlm.train.choice import check_objective, with_objective
from vlm.train.deepspeed import check_deepspeed, check_engine
from vlm.train.deepspeed.settings import resolve_engine
from vlm.train.hardware import Hardware
from vlm.train.metrics import read_rows
from vlm.train.trackers import check_trackers
from vlm.weights.checkpoint import DESCRIPTION, MANIFEST, PROCESSOR, Description, Origin, step_folders
from vlm.weights.source import ModelSource, describe_model

NEW_PROJECTOR_LR = 1e-3


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # `prepare` resolves it: its rates, precision and dp are spelled out
    source: ModelSource
    dataset: Dataset

    @property
    def steps(self) -> int:
        return self.recipe.train.total_steps(self.dataset.steps_per_epoch)

    @property
    def longest(self) -> int:
        """The most tokens in a sequence."""
        train = self.recipe.train
        return self.dataset.longest + (train.grpo.max_new_tokens - 1 if train.objective == "grpo" else 0)

    @property
    def least_budget(self) -> int:
        """The most tokens that must be in one micro-batch together."""
        return self.longest * (2 if self.recipe.train.learns_from == "pairs" else 1)

    @property
    def samples(self) -> int:
        """In a step, of those that ranks can share out."""
        train = self.recipe.train
        return train.batch_size * (train.grpo.group if train.objective == "grpo" else 1)

    @property
    def most_tokens(self) -> int:
        """In a step."""
        return self.least_budget * self.samples

    @cached_property
    def step_tokens(self) -> int:
        """In the first step of the data, or of the stage of it that has most. Answers to come count in full."""
        if self.recipe.train.objective == "grpo":
            return self.most_tokens
        starts = (1, *(stage.start for stage in self.recipe.data.stages if stage.start <= self.steps))
        return max(sum(len(each) + len(each.rejected or ()) for each in self.dataset.step(at)) for at in starts)

    @property
    def has_prefixes(self) -> bool:
        """Whether samples may begin alike, and that is to be computed once."""
        train, config = self.recipe.train, self.source.config
        repeats = config.has_tower or train.learns_from != "answers"
        return train.share_prefix and repeats and isinstance(config, ModelConfig)

    @property
    def shares_prefixes(self) -> bool:
        config = self.source.config
        return self.has_prefixes and isinstance(config, ModelConfig) and config.language.is_all_attention

    @property
    def may_replay(self) -> bool:
        """Whether CUDA graphs can hold the decoder's blocks, so that a slow host would not matter."""
        train, layout, config = self.recipe.train, self.recipe.parallel, self.source.config
        # Rollouts would need the graphs' memory at every step.
        if not isinstance(config, ModelConfig) or train.trains_decoder or train.objective == "grpo":
            return False
        # FSDP's hooks on a block would be recorded with it.
        is_alone = layout.ranks == 1 and layout.engine == "torch" and layout.zero < 3 and not layout.offload
        decoder = config.language
        return is_alone and decoder.is_dense_attention and decoder.head_width <= LARGEST_HEAD and decoder.layers > 1

    def share(self, tp: TensorParallel, ep: Group, cp: ContextParallel, stage: Stage | None) -> AnyModel:
        """The part of the model that a rank in these places computes with, on the meta device."""
        model = self.source.new_model(self.recipe.train.lora, tp, stage)
        if isinstance(model, Model):
            model.divide(ep, cp)
        model.freeze(self.recipe.train.freeze)
        return model


def prepare(
    recipe: Recipe, launched_ranks: int | None = None, hardware: Sequence[Hardware] = (), with_weights: bool = True
) -> Job:
    """Checks all that can be checked, the quick things first. `hardware` is every rank's, by default this one's."""
    recipe = resolve_engine(recipe.replace(parallel=_resolve_layout(recipe.parallel, launched_ranks)))
    check_trackers(recipe.train.trackers)
    source = describe_start(recipe).with_weights() if with_weights else describe_start(recipe)
    recipe = with_objective(recipe, source.config.has_tower)
    for check in setting_checks(recipe, source):
        check()
    for pattern in idle_patterns(recipe.train, source):
        log.warning(pattern)
    recipe = _resolve_training(recipe, source, hardware or [Hardware.current()])
    if source.is_quantized:
        log.info("The linear layers of the decoder's blocks are held in 4 bits.")
    if recipe.train.precision == "fp8":
        _report_narrow_layers(outline(recipe.train, source))
    if recipe.parallel.engine == "deepspeed":
        check_deepspeed(recipe, outline(recipe.train, source))
    if ignored := ignored_keys(recipe, source.config.language.idle_keys()):
        log.warning("\n  ".join(["These keys have no effect on training:", *ignored]))
    job = with_data(recipe, source)
    check_lengths(job)
    for fault in schedule_faults(recipe.train, job.steps):
        log.warning(fault)
    return job


def describe_start(recipe: Recipe) -> ModelSource:
    """The model from which the run in the recipe's `output` starts, or has started."""
    section, run = recipe.model, Path(recipe.output)
    for file in (*run.glob(f"*/{DESCRIPTION}"), *run.glob(f"checkpoints/*/{DESCRIPTION}")):
        with suppress(InputError):  # a damaged one
            begun = Description.parse(read_json(file), str(file))
            section = as_started(section, begun.config)
            if section.adapter is None and _began_without_adapter(section, begun.origin):
                section = section.replace(adapter="ignore")
    return describe_model(section, recipe.train.seed)


def _began_without_adapter(section: ModelSection, origin: Origin) -> bool:
    """Such a run goes on with the same weights, whatever adapter lies beside them."""
    names = section.pretrained, *(base_named(section, part) for part in NOUNS)
    named = {str(name).partition("@")[0] for name in names}
    return all(each.name in named and each.config is None for each in origin.parts.values())


def setting_checks(recipe: Recipe, source: ModelSource) -> list[Callable[[], None]]:
    """They refuse what is wrong on any machine, and with any data."""
    layout = partial(check_layout, recipe.parallel, source.config)
    four_bit = partial(_check_four_bit, recipe, source)
    return [
        layout,
        four_bit,
        partial(check_objective, recipe),
        *(
            partial(check, recipe.train, source)
            for check in (_check_rates, _check_frozen, _check_patterns, _check_balance)
        ),
    ]


def idle_patterns(train: TrainSection, source: ModelSource) -> list[str]:
    """A warning for each of `no_weight_decay` that has no effect."""
    if not train.no_weight_decay:
        return []
    names = [name for name, each in declared(outline(train, source)).items() if not each.is_buffer]
    return [
        f"train.no_weight_decay: {pattern!r} matches no parameter. Names are like {names[-1]}."
        for pattern in train.no_weight_decay
        if not any(re.search(pattern, name) for name in names)
    ]


def with_data(recipe: Recipe, source: ModelSource, checking: bool = False) -> Job:
    """Opens the data, with the processor that the model will keep. `checking` is as in `open_dataset`."""
    data, run, known = recipe.data, Path(recipe.output), source.processor.learned
    text = is_text(recipe, has_tower=source.config.has_tower)
    # A model keeps the tokens that it has learned.
    tokens = tuple(dict.fromkeys([*(known.special_tokens if data.content_tokens else ()), *data.special_tokens]))
    thinking = known.thinking if text else data.thinking
    if thinking is None and not text and not _began_without_switch(run):
        thinking = False  # until the data shows reasoning
    processor = source.processor.with_learned(
        special_tokens=tokens,
        content_tokens=data.content_tokens,
        thinking=thinking,
        video=(video.fps, video.max_frames) if (video := recipe.model.video) else known.video,
    )
    processor = processor.for_training(text, new=source.is_new("language"))
    dataset = open_dataset(recipe, processor, source.config.language.vocabulary, checking, text)
    processor = dataset.corpus.processor if isinstance(dataset, InstructionDataset) else processor
    dataset = dataset if checking else _as_begun(dataset, run)
    depth = data.bit_depth or stored_bit_depth(run) or dataset.provenance.bit_depth or known.bit_depth
    return Job(recipe, replace(source, processor=processor.with_learned(bit_depth=depth)), dataset)


def check_lengths(job: Job) -> None:
    longest, limit = job.dataset.longest, job.source.config.language.length_limit
    if limit is not None and longest > limit:
        raise InputError(
            f"Samples have up to {longest} tokens, and this model takes {limit}. Set data.max_length={limit}."
        )


def scorer_for(job: Job) -> Scorer | None:
    recipe, has_tower = job.recipe, job.source.config.has_tower
    return None if recipe.eval is None else Scorer(recipe.eval, recipe.data, has_tower)


def _as_begun(dataset: Dataset, run: Path) -> Dataset:
    """Rows that a run skipped stay out when they have become usable, since they would shift all the others."""
    if isinstance(dataset, InstructionDataset) and step_folders(run / "checkpoints"):
        with suppress(OSError, ValueError, LookupError, TypeError):
            recorded = json.loads((run / "data.json").read_bytes())["fingerprint"]
            skipped = {(Path(row["file"]).name, row["row"]) for row in read_rows(run / "skipped.jsonl")}
            if dataset.fingerprint != recorded and (earlier := dataset.without(skipped)).fingerprint == recorded:
                return earlier
    return dataset


def stored_bit_depth(run: Path) -> int | None:
    """A run goes on with the depth that it began with."""
    begun = _learned_in(step_folders(run / "checkpoints").values())
    return begun.bit_depth if begun else None


def _began_without_switch(run: Path) -> bool:
    """Such a run keeps the tokens and targets that it had, also when it has finished."""
    begun = _learned_in([*step_folders(run / "checkpoints").values(), run / "model", run / "best"])
    return begun is not None and begun.thinking is None


def _learned_in(checkpoints: Iterable[Path]) -> Learned | None:
    for folder in checkpoints:
        with suppress(InputError):  # a damaged checkpoint, which is passed over
            if (folder / MANIFEST).is_file():
                return Learned.read(folder / PROCESSOR)
    return None


def outline(train: TrainSection, source: ModelSource) -> AnyModel:
    """The whole model on the meta device, for counting."""
    model = source.new_model(train.lora)
    model.freeze(train.freeze)
    return model


def _resolve_layout(layout: ParallelSection, launched_ranks: int | None) -> ParallelSection:
    layout = layout.replace(dp=layout.dp or max(1, (launched_ranks or layout.ranks) // layout.model_ranks))
    if launched_ranks is not None and layout.ranks != launched_ranks:
        raise InputError(
            f"The launcher started {launched_ranks} rank(s), but dp={layout.dp} × {layout.factors()} "
            f"needs {layout.ranks}. Change the one or the other."
        )
    return layout


def check_layout(layout: ParallelSection, config: AnyConfig) -> None:
    check_engine(layout)
    if isinstance(config, StockConfig):
        remedy = "Use parallel.dp, with parallel.zero=3 if one rank cannot hold it."
        for key in ("tp", "pp", "ep", "cp"):
            if getattr(layout, key) > 1:
                raise InputError(
                    f"parallel.{key} needs a native model ({', '.join([*FAMILIES, *DECODERS])}), and this one runs on "
                    f"transformers' modules. {remedy}"
                )
        return
    decoder = config.language
    if layout.ep > 1:
        _check_experts(layout, decoder.experts.count if decoder.experts and decoder.sparse_blocks else 0)
    if layout.pp > decoder.layers:
        raise InputError(f"parallel.pp={layout.pp} is more than the decoder's {decoder.layers} layers. Lower it.")
    if decoder.has_heads and layout.tp > decoder.heads:
        raise InputError(f"parallel.tp={layout.tp} is more than the decoder's {decoder.heads} heads. Lower it.")
    if decoder.has_heads and layout.cp * layout.tp > decoder.heads:
        raise InputError(
            f"parallel.cp={layout.cp} × tp={layout.tp} is more than the decoder's {decoder.heads} heads. Lower one."
        )
    if decoder.has_attention and decoder.key_heads % layout.tp:
        log.info(f"{decoder.key_heads} key heads do not divide by tp={layout.tp}, so some ranks hold blank ones.")


def _check_experts(layout: ParallelSection, experts: int) -> None:
    if not experts:
        raise InputError(f"parallel.ep={layout.ep} divides a model's experts, and this one has none. Remove it.")
    for count, what in ((experts, f"a block's {experts} experts"), (layout.dp, f"parallel.dp={layout.dp}")):
        if count and count % layout.ep:
            raise InputError(f"parallel.ep={layout.ep} does not divide {what}. Choose a number that does.")


def _check_rates(train: TrainSection, _: ModelSource) -> None:
    if train.min_lr > train.lr:
        raise InputError(f"train.min_lr ({train.min_lr}) is above train.lr ({train.lr}). Lower it.")


def _check_frozen(train: TrainSection, source: ModelSource) -> None:
    if source.is_new("projector") and "projector" in train.freeze:
        raise InputError("train.freeze names the projector, but it is new and random. Let it train.")
    if not any(outline(train, source).count_parameters(trainable=True).values()):
        raise InputError(f"train.freeze={train.freeze} leaves nothing to train. Freeze less, or use LoRA.")


def _check_four_bit(recipe: Recipe, source: ModelSource) -> None:
    if not source.is_quantized:
        return
    train, layout, model = recipe.train, recipe.parallel, source.new_model()
    if not any(layer.four_bit for layer in model.linears().values()):
        if source.quantize:
            raise InputError("This model's blocks have no linear layer that can be quantized. Remove model.quantize.")
        return
    subject, other_way = f"model.quantize={source.quantize}", "remove model.quantize"
    if source.quantize is None:
        subject, other_way = f"The 4-bit {source.bases['language'].name}", "use its 16-bit original or its `vlm export`"
    if train.trains_decoder:
        raise InputError(f"{subject} needs a frozen decoder. Set train.lora.rank=16, or {other_way}.")
    obstacles = {
        "parallel.tp. Use parallel.zero=3 or parallel.pp": layout.tp > 1,
        "DeepSpeed. Set parallel.engine=torch, which has ZeRO too": layout.engine == "deepspeed" or layout.deepspeed,
        "ZeRO 3 before torch 2.12. Upgrade torch, or set parallel.zero=2": layout.zero == 3
        and torch.__version__ < "2.12",
        "train.precision=fp8. Set bf16": train.precision == "fp8",
        "mup. Use another decoder": source.config.language.mup,
    }
    if obstacle := next((words for words, applies in obstacles.items() if applies), None):
        raise InputError(f"{subject} does not work with {obstacle}, or {other_way}.")
    inside = nn.ModuleList(model.decoder_blocks())
    packed = sum(layer.specs["packed"].count for layer in model.linears().values() if layer.four_bit)
    if (others := sum(each.numel() for each in inside.parameters() if each.is_floating_point())) > packed:
        warn_once(
            f"Only {packed / (packed + others):.0%} of the blocks' weights are in 4 bits. Stacked experts never are."
        )


def _check_balance(train: TrainSection, source: ModelSource) -> None:
    config = source.config
    if train.balance_loss and (isinstance(config, StockConfig) or not config.language.sparse_blocks):
        cause = "runs on transformers' modules" if isinstance(config, StockConfig) else "has none"
        raise InputError(f"train.balance_loss needs native experts, and this model {cause}. Remove it.")


def _check_patterns(train: TrainSection, _: ModelSource) -> None:
    for pattern in train.no_weight_decay or ():
        try:
            re.compile(pattern)
        except re.error as error:
            raise InputError(f"train.no_weight_decay: {pattern!r} is not a regular expression ({error}).") from None


def _report_narrow_layers(model: AnyModel) -> None:
    blocks = nn.ModuleList(model.decoder_blocks())
    layers = {name: each for name, each in blocks.named_modules() if isinstance(each, Linear)}
    narrow = [name.rpartition(".")[2] for name, layer in layers.items() if not layer.suits_float8]
    reason = f"a side of less than {SMALLEST_FLOAT8_SIDE}, where float8 gains nothing"
    if len(narrow) == len(layers):
        log.warning(f"train.precision=fp8 has no effect, and the run is in bf16: every layer has {reason}.")
    elif narrow:
        log.info(f"These layers stay in bf16, since they have {reason}: {', '.join(dict.fromkeys(narrow))}.")


def _resolve_precision(recipe: Recipe, hardware: Sequence[Hardware]) -> str:
    """One that suits the least able of the devices."""
    train, precision = recipe.train, recipe.train.precision
    if precision == "auto" and all(each.has_bf16 for each in hardware):
        precision = "bf16"
    elif precision == "auto":
        suits_fp16 = all(each.has_fp16 for each in hardware) and recipe.parallel.engine == "torch"
        precision = "fp16" if suits_fp16 and not _began_in_fp32(Path(recipe.output)) else "fp32"
    if precision in ("fp32", "fp16") and train.optimizer_state == "bf16":
        raise InputError(
            f"train.optimizer_state=bf16 needs train.precision=bf16 or fp8, and this run is in {precision}."
        )
    if precision == "fp8" and (lacking := [each for each in hardware if not each.has_float8]):
        if lacking[0].is_gpu:
            raise InputError(f"{lacking[0].name} has no float8. Set train.precision=bf16.")
        log.warning("A CPU only imitates float8's rounding, which is slower than any other precision.")
    return precision


def _began_in_fp32(run: Path) -> bool:
    return (run / RUN_MARK).is_file() and load_recipe(run / RUN_MARK).train.precision == "fp32"


def _resolve_training(recipe: Recipe, source: ModelSource, hardware: Sequence[Hardware]) -> Recipe:
    train = recipe.train
    # A new projector has to catch up before the decoder learns to do without it, and a pretrained tower is fragile.
    lr = _ordinary_rate(train) if source.config.language.mup else train.lr
    projector_lr, vision_lr = lr, lr
    if source.config.has_tower:
        if source.is_new("projector"):
            projector_lr = max(lr, min(10 * lr, NEW_PROJECTOR_LR))
        if not source.is_new("vision") and not (train.lora and "vision" in train.lora.parts):
            vision_lr = lr / 10
    train = train.replace(
        precision=_resolve_precision(recipe, hardware),
        projector_lr=projector_lr if train.projector_lr is None else train.projector_lr,
        vision_lr=vision_lr if train.vision_lr is None else train.vision_lr,
    )
    return recipe.replace(train=train)


def _ordinary_rate(train: TrainSection) -> float:
    """Under μP the recipe's rate and decay have other units, and the rate would wreck a tower or a projector."""
    if 0 < train.lr < 0.005:
        log.warning(f"Under mup, train.lr={train.lr} leaves the hidden matrices almost still. Try 0.5.")
    if train.weight_decay > 0.005:
        log.warning(f"Under mup, train.weight_decay={train.weight_decay} is the share lost in every step. Try 1e-4.")
    return TrainSection().lr

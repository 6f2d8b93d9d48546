"""The recipe: everything that decides a training run."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from vlm.files import write_text
from vlm.recipe.functions import with_names
from vlm.recipe.given import with_files
from vlm.recipe.paths import anchor_paths
from vlm.recipe.section import Section

Part = Literal["vision", "projector", "language"]
ImageFit = Literal["stretch", "crop", "pad"]
Implementation = Literal["auto", "native", "transformers"]
Quantization = Literal["nf4"]
AdapterUse = Literal["apply", "ignore"]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Names = Annotated[list[str], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Video(Section):
    fps: PositiveFloat = 2.0
    """How many frames a second are taken. The frames of a list lie so far apart."""
    max_frames: Annotated[int, Field(ge=2)] = 64
    """A longer clip gets these, evenly spaced."""


class ModelSection(Section):
    language: str | dict[str, Any] | None = None
    """A hub id, folder or preset, or a mapping of decoder settings with an optional `base` that names one of those."""
    vision: str | dict[str, Any] | None = None
    """The tower, named like `language`. Leave it out for a text-only model."""
    pretrained: str | None = None
    """A whole model in place of the two: a hub id, a folder, a peft adapter, an earlier run or a checkpoint."""
    adapter: AdapterUse | None = None
    """For a folder with a peft adapter beside a model's weights: `ignore` if those include it already."""
    tokenizer: str | None = None
    """A hub id, a folder, a SentencePiece `.model` file or `bytes`. Default: the language model's, else bytes."""
    projector: Literal["idefics3", "llava"] | None = None
    """Default: idefics3, but llava for a Qwen decoder or a tower that idefics3 cannot take."""
    pixel_shuffle: PositiveInt | None = None
    """The side of the square of patches that the idefics3 projector makes one token. Default: 2."""
    vision_layer: int | None = None
    """The block whose output is read, from 1, or negative from the end. Default: -2 for CLIP, else -1."""
    image_fit: ImageFit | None = None
    """How an image becomes a square. Default: as the tower was trained."""
    max_tiles: PositiveInt | None = None
    """The most tiles for one image, its overview included, in a model that tiles."""
    max_image_tokens: PositiveInt | None = None
    """The most tokens for one image, where their number follows the image. Default: 1280, but none for native tiles."""
    video: Video | None = None
    """Which frames of a clip the model gets. Default: as it was trained here, or else the defaults below."""
    implementation: Implementation = "auto"
    """Whose modules run the model. auto is native wherever ours compute the model, else transformers."""
    quantize: Quantization | None = None
    """Holds the linear layers of a frozen decoder's blocks in 4 bits. With `train.lora` that is QLoRA."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.pretrained is None and self.language is None:
            raise ValueError("name the model with model.language or model.pretrained.")
        for key in ("language", "vision", "projector", "pixel_shuffle", "vision_layer"):
            if self.pretrained is not None and getattr(self, key) is not None:
                raise ValueError(f"model.pretrained is a whole model, so remove it or model.{key}.")
        if self.max_tiles is not None and self.max_image_tokens is not None:
            raise ValueError("set model.max_tiles or model.max_image_tokens, not both.")
        return self


class Source(Section):
    """One data set of a mixture. A bare string stands for its `path`."""

    path: str
    """A file, folder, glob or hub id, or `random` for random tokens."""
    weight: PositiveFloat = 1.0
    """Conversations: how often each row comes in an epoch. Text: this source's share of the samples."""
    images: str | None = None
    """Overrides `data.images`."""
    text_column: str | None = None
    """Overrides `data.text_column`."""
    split: str | None = None
    """Of a hub data set, a folder, a glob or a `split` column. Default: train, but validation under `data.valid`."""
    subset: str | None = None
    """The configuration of a hub data set."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Keeps this share of the rows, from the first."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, values: Any) -> Any:
        return {"path": str(values)} if isinstance(values, str | Path) else values


Sources = str | Annotated[list[Source], Field(min_length=1)]


def as_sources(sources: Sources | None, split: str = "train") -> list[Source]:
    """`split` is for those that name none."""
    listed = [Source(path=sources)] if isinstance(sources, str) else sources or []
    return [source.replace(split=source.split or split) for source in listed]


class Stage(Section):
    """Text that takes over from a given step."""

    start: Annotated[int, Field(ge=2)]
    """Its first step."""
    train: Sources | None = None
    """Overrides `data.train`."""
    max_length: PositiveInt | None = None
    """Overrides `data.max_length`."""
    seed: NonNegativeInt | None = None
    """Overrides `data.seed`."""


class Columns(Section):
    """What columns mean, where their names do not tell. A dotted name reaches into a nested value."""

    image: Names = Field(default_factory=list)
    """One or several, in the order in which they are shown."""
    question: str | None = None
    """What is asked."""
    answer: str | None = None
    """What is learned, and scored against."""
    answers: str | None = None
    """A list of references, of which the commonest is learned."""
    caption: str | None = None
    """An answer with no question. Each of a list is a sample."""
    messages: str | None = None
    """A list of turns."""
    options: Names = Field(default_factory=list)
    """A list of options, or a column for each."""
    answer_as: Literal["letter", "index", "number", "text"] | None = None
    """How an answer names its option: an index counts from 0, and a number from 1. Default: what fits the file."""
    context: Names = Field(default_factory=list)
    """Shown before the hint and the question."""
    hint: str | None = None
    """Shown before the question."""
    system: str | None = None
    """The system prompt."""
    reasoning: str | None = None
    """Learned before the last answer."""
    tools: str | None = None
    """The functions that the model may call."""
    id: str | None = None
    """Names a question in results."""
    split: str | None = None
    """Says which split a row is in."""
    prediction: str | None = None
    """What `vlm score` scores."""
    ignore: Names = Field(default_factory=list)
    """Columns, or keys of turns, that are not read."""
    verbatim: Names = Field(default_factory=list)
    """Columns whose text is only text, though it looks like a list or names an image."""


class DataSection(Section):
    train: Sources
    """A file, folder, glob or hub id, or a list of sources. The format is detected."""
    valid: Sources | None = None
    """Validation data, named like `train`. Without an `eval` section, the lowest loss on it decides `best/`."""
    valid_fraction: Fraction = 0.0
    """Holds this share of `train` out for validation, with each image on one side."""
    exclude_held_out: bool = True
    """Whether a folder or glob in `train` leaves out what validates or tests, and copies count as one image."""
    columns: Columns = Columns()
    images: str | None = None
    """The folder that image paths start from. Default: the data file's."""
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None
    """How many bits of a 16-bit image are in use. Default: the fewest of 8, 10, 12, 14 and 16 that hold all images."""
    max_length: PositiveInt = 2048
    """The most tokens in a sample, image tokens included; for text, the window."""
    on_error: Literal["stop", "skip"] = "stop"
    """Whether a bad row stops the run or is dropped and listed."""
    questions_per_image: PositiveInt | None = None
    """Keeps up to this many rows with the same image together, so that they share its computation. Default: 8, or a
    quarter of a smaller batch, so that a step always compares several images."""
    template: Literal["chat", "plain"] = "chat"
    """plain: the images and the answer alone, as captions are in LLaVA's first stage."""
    special_tokens: list[str] = Field(default_factory=list)
    """Special tokens that the data means as tokens. The trained model remembers them."""
    content_tokens: bool = True
    """Whether the model's own tokens for content, such as `<think>` and those around boxes, are tokens in answers."""
    thinking: bool | None = None
    """The chat template's switch, in training and in the trained model's answers. Default: on if an answer in
    `train` has reasoning."""
    encoding: str | None = None
    """Of text files. Default: detected."""
    delimiter: str | None = None
    """Of tables. Default: detected."""
    quotes: bool | None = None
    """Whether quotes in a table enclose a cell, or are text. Default: they enclose, unless whole rows lie inside."""
    sheet: str | None = None
    """Of a workbook that has several with data."""
    text_column: str | None = None
    """The column to pretrain on. Default: `text`."""
    concatenate: bool = False
    """Whether several sources of text are joined, so that each counts by its size and not by its `weight`."""
    add_eos: bool = True
    """Whether the tokenizer's end token follows each document."""
    reset_at_documents: bool = True
    """Whether attention, state and positions stop where a document ends inside a window."""
    stages: list[Stage] = Field(default_factory=list)
    """Text that takes over from `train` at later steps."""
    seed: NonNegativeInt | None = None
    """Of the samples' order. Default: `train.seed`."""
    workers: NonNegativeInt | None = None
    """Threads on each rank that decode images, on a GPU in a process of their own. Default: from the cores at hand."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.valid is not None and self.valid_fraction:
            raise ValueError("set data.valid or data.valid_fraction, not both.")
        starts = [stage.start for stage in self.stages]
        if starts != sorted(set(starts)):
            raise ValueError(f"stages must start at rising steps, not at {starts}.")
        return self


class Lora(Section):
    rank: PositiveInt = 16
    """Of each adapter."""
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. Default: twice the rank."""
    parts: Annotated[list[Literal["language", "vision"]], Field(min_length=1)] = ["language"]
    """The parts that get adapters. Their own weights are frozen."""
    targets: list[str] | None = None
    """The linear layers to adapt, such as `q_proj`. Default: all those in blocks, and native experts."""

    @property
    def scale(self) -> float:
        return 2.0 if self.alpha is None else self.alpha / self.rank


class DpoSection(Section):
    beta: PositiveFloat = 0.1
    """Higher keeps the model nearer to what it was at step 0."""
    sft: NonNegativeFloat = 0.0
    """The weight of the ordinary loss on the chosen answers."""


class OrpoSection(Section):
    beta: PositiveFloat = 0.1
    """The weight of the loss on the odds ratio."""
    sft: NonNegativeFloat = 1.0
    """The weight of the ordinary loss on the chosen answers."""


class SimpoSection(Section):
    beta: PositiveFloat = 2.0
    """Scales an answer's mean log-probability."""
    gamma: NonNegativeFloat = 0.5
    """The margin that the chosen answer should have."""
    sft: NonNegativeFloat = 0.0
    """The weight of the ordinary loss on the chosen answers."""


class GrpoSection(Section):
    group: Annotated[int, Field(ge=2, le=1024)] = 8
    """Answers to each prompt."""
    rewards: Annotated[dict[str, float], Field(min_length=1)] = {"exact": 1.0}
    """Each metric or `file.py:function`, with its weight."""
    max_new_tokens: PositiveInt = 256
    """Of an answer. They come on top of `data.max_length`."""
    temperature: PositiveFloat = 1.0
    """Of the answers, and of the probabilities that train."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the model at step 0."""
    mask_cut: bool = False
    """Whether answers that reach `max_new_tokens` are left out of the loss."""

    @field_validator("rewards", mode="before")
    @classmethod
    def _name_functions(cls, rewards: Any) -> Any:
        return with_names(rewards) if isinstance(rewards, dict) else rewards


class TrainSection(Section):
    objective: Literal["auto", "sft", "dpo", "orpo", "simpo", "grpo"] = "auto"
    """auto is dpo for preference pairs, and otherwise sft: the ordinary loss on each answer."""
    dpo: DpoSection = DpoSection()
    """For that objective."""
    orpo: OrpoSection = OrpoSection()
    """For that objective."""
    simpo: SimpoSection = SimpoSection()
    """For that objective."""
    grpo: GrpoSection = GrpoSection()
    """For that objective."""
    epochs: PositiveFloat = 1
    """Passes over the data, unless `steps` is set."""
    steps: PositiveInt | None = None
    """Optimizer steps."""
    batch_size: PositiveInt = 32
    """Samples in a step, over all ranks. A pair counts as one, and so does a prompt with its group."""
    seed: NonNegativeInt = 0
    """Of random weights and the samples' order."""
    lr: NonNegativeFloat = 1e-4
    """The decoder's peak rate. Pairs and grpo have lower defaults of their own."""
    projector_lr: NonNegativeFloat | None = None
    """Default: `lr`; for a new projector ten times that, up to 1e-3."""
    vision_lr: NonNegativeFloat | None = None
    """Default: `lr`; for a pretrained tower without adapters a tenth of that."""
    freeze: list[Part] = ["vision"]
    """The parts whose own weights do not train."""
    lora: Lora | None = None
    """Trains low-rank adapters in place of whole weights."""
    warmup_fraction: Fraction = 0.03
    """The share of the steps that warm up, unless `warmup_steps` is set."""
    warmup_steps: NonNegativeInt | None = None
    """Steps that warm up."""
    warmup_style: Literal["linear", "from-zero", "constant"] = "linear"
    """from-zero is linear with a first step at rate 0, as in nanotron and transformers."""
    decay: Literal["cosine", "linear", "1-sqrt", "constant"] = "cosine"
    """How the rate falls from `lr` to `min_lr`."""
    decay_start: NonNegativeInt | None = None
    """Steps done before the decay begins. Default: the warm-up's."""
    decay_steps: PositiveInt | None = None
    """The decay's length. Default: the steps that remain."""
    min_lr: NonNegativeFloat = 0.0
    """The decoder's final rate. Other parts fall in proportion."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    """AdamW's."""
    eps: PositiveFloat = 1e-8
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's."""
    no_weight_decay: list[str] | None = None
    """Regular expressions for the names of parameters that do not decay. Default: gains and biases."""
    clip: PositiveFloat | None = 1.0
    """The largest gradient norm, or null."""
    label_smoothing: Fraction = 0.0
    """Of the training loss."""
    balance_loss: NonNegativeFloat | None = None
    """The weight of the loss that evens out the experts' load. Default: 0, but 0.01 for a decoder that starts from
    random weights."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """auto is bf16 if every GPU has it, else fp16 from Volta on, else fp32. fp16 scales the loss, and goes on in fp32
    if activations overflow. fp8 is bf16 with most of the decoder's products in float8."""
    optimizer_state: Literal["fp32", "bf16"] = "fp32"
    """bf16 keeps weights, gradients and moments in bf16 and rounds stochastically: 8 bytes a parameter, not 18."""
    share_prefix: bool = True
    """Whether samples of a step that begin with the same tokens and image compute that prefix once."""
    pack: bool = True
    """Whether a model on transformers' modules gets its samples packed where that is proven, or always padded."""
    token_budget: PositiveInt | None = None
    """The most tokens in a micro-batch, but at least the longest sample. Default: from the memory at hand."""
    recompute: bool | None = None
    """Whether blocks run again in backward to save memory. Default: when needed."""
    compile: bool | None = None
    """Whether blocks are compiled. Default: on a GPU, unless the run is short or they are all fused already."""
    feature_cache_gib: NonNegativeFloat = 2.0
    """The most memory on each rank for a frozen tower's features."""
    valid_every: PositiveInt | None = None
    """Steps between validations. Default: ten in a run."""
    valid_samples: PositiveInt | None = 1024
    """The most samples in a validation, or null for all."""
    shown_samples: NonNegativeInt = 4
    """How many of them are answered at each validation, and kept."""
    patience: PositiveInt | None = None
    """Validations without a gain, after which the run stops."""
    checkpoint_every: PositiveInt = 500
    """Steps between checkpoints. The last step always has one."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest stay on disk."""
    allow_changes: bool = False
    """Resumes although the recipe or the data changed in a way that alters the training."""
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    """Where metrics go besides `metrics.jsonl`."""

    @property
    def learns_from(self) -> Literal["answers", "pairs", "prompts"]:
        return "answers" if self.objective in ("auto", "sft") else "prompts" if self.objective == "grpo" else "pairs"

    @property
    def trains_decoder(self) -> bool:
        """Its own weights, and not adapters."""
        return "language" not in (*self.freeze, *(self.lora.parts if self.lora else ()))

    @property
    def pairs(self) -> DpoSection | OrpoSection | SimpoSection:
        return getattr(self, self.objective)

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))


def _with_commas(metrics: Any) -> Any:
    listed = list(metrics) if isinstance(metrics, list | tuple) else [metrics]
    if all(isinstance(each, str) or callable(each) for each in listed):
        listed = list(with_names(dict.fromkeys(listed)))
    return ",".join(listed) if listed and all(isinstance(each, str) for each in listed) else metrics


class EvalSection(Section):
    questions: str
    """Questions to answer during training. The model that scores best is kept in `best/`."""
    metric: Annotated[str, BeforeValidator(_with_commas)] = "auto"
    """As in `vlm eval`. Of several, the first decides `best/`. auto is the one that suits the references."""
    images: str | None = None
    """The folder that their image paths start from. Default: the file's."""
    split: str = "validation"
    """Of a hub data set, a folder, a glob or a `split` column."""
    every: PositiveInt | None = None
    """Steps between evaluations. Default: at every checkpoint."""
    limit: PositiveInt | None = None
    """Uses only the first questions."""
    answers: str | None = None
    """A file of references, for questions that do not hold their own."""
    suffix: str = ""
    """Follows each question on a line of its own."""
    max_new_tokens: PositiveInt | None = None
    """The longest answer. Default: as in `vlm eval`."""


class ParallelSection(Section):
    dp: PositiveInt | None = None
    """Data-parallel ranks. Default: what the other keys leave of a launcher's ranks, or of this machine's GPUs."""
    tp: PositiveInt = 1
    """Tensor-parallel ranks."""
    pp: PositiveInt = 1
    """Pipeline stages."""
    ep: PositiveInt = 1
    """Among how many of the data-parallel ranks a block's experts are divided. It must divide `dp`."""
    cp: PositiveInt = 1
    """Context-parallel ranks, which divide one micro-batch's tokens and images. ZeRO shards over them too."""
    zero: Annotated[int, Field(ge=0, le=3)] = 0
    """What data-parallel ranks shard: 1 the optimizer's state, 2 also gradients, 3 also parameters."""
    offload: bool = False
    """Keeps the optimizer and its shards in host memory."""
    sequence_parallel: bool = False
    """Splits the residual stream's tokens over the tensor-parallel ranks."""
    schedule: Literal["1f1b", "afab"] = "1f1b"
    """The pipeline's. afab runs all forward passes, then all backward passes."""
    engine: Literal["torch", "deepspeed"] = "torch"
    """torch is FSDP2."""
    deepspeed: str | None = None
    """A DeepSpeed JSON file, for that engine."""

    @property
    def model_ranks(self) -> int:
        """Those that work on one micro-batch."""
        return self.cp * self.tp * self.pp

    @property
    def replicas(self) -> int:
        """The ranks that compute with the same weights, and so those over which ZeRO shards."""
        return (self.dp or self.ep) * self.cp

    @property
    def ranks(self) -> int:
        return (self.dp or self.ep) * self.model_ranks

    def factors(self) -> str:
        """Of `model_ranks`."""
        return f"cp={self.cp} × " * (self.cp > 1) + f"tp={self.tp} × pp={self.pp}"

    def describe(self) -> str:
        sizes = {"dp": self.dp, "cp": self.cp, "tp": self.tp, "pp": self.pp, "ep": self.ep}
        return " ".join(f"{key}={size}" for key, size in sizes.items() if size != 1 or key not in ("cp", "ep"))


@dataclass(frozen=True)
class Inherited:
    """The values that a recipe took from a file which its user did not write. They play no part in equality."""

    values: dict[str, Any] = field(default_factory=dict, compare=False)


class Recipe(Section):
    model: ModelSection
    data: DataSection
    train: TrainSection = TrainSection()
    eval: EvalSection | None = None
    parallel: ParallelSection = ParallelSection()
    output: str = "runs/default"
    """The run's folder. Default: `runs/` and the recipe file's name."""

    _inherited: Inherited = Inherited()

    @model_validator(mode="before")
    @classmethod
    def _store_rows(cls, values: Any) -> Any:
        return with_files(values, Source.model_fields)

    @property
    def data_seed(self) -> int:
        return self.train.seed if self.data.seed is None else self.data.seed

    @property
    def held_out(self) -> list[Source]:
        """What the run is validated and scored on."""
        scored = [self.eval.questions, self.eval.answers] if self.eval else []
        sources = [Source(path=path, split=self.eval and self.eval.split) for path in scored if path]
        return as_sources(self.data.valid, "validation") + sources

    def replace(self, **changes: Any) -> Self:
        changed = super().replace(**changes)
        changed._inherited = self._inherited
        return changed

    def save(self, path: str | Path) -> None:
        """Writes the recipe as YAML, with every default spelled out.

        Paths in a file start from that file, so they are made absolute unless it goes to the working folder.
        """
        values = self.model_dump(mode="json")
        if Path(path).parent.resolve() != Path.cwd():
            values = anchor_paths(values, Path.cwd())
        write_text(Path(path), yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

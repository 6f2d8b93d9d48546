"""A model before it is built, and the way from its name to its weights in three steps.

1. `open_bases` opens the pretrained models that the recipe names.
2. `compose` has their families describe the model. `describe_model` stops here, with no weights downloaded.
3. `ModelSource.fill` reads this rank's shards.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from vlm.console import warn_once
from vlm.data.processor.processor import Processor
from vlm.errors import InputError
from vlm.files import user_path
from vlm.kernels.gemm import has_kernel
from vlm.models.compose import compose
from vlm.models.config import AnyConfig, ModelConfig, Parts
from vlm.models.families import HEAD, is_new_tower_naming
from vlm.models.model import AnyModel, Model, new_model
from vlm.models.processors import load_processor
from vlm.models.stock.config import StockConfig
from vlm.models.stock.model import StockModel
from vlm.models.trainable import part_of
from vlm.nn.frozen import fuse_frozen
from vlm.nn.parameters import declared, materialize, shards
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import ALONE, TensorParallel
from vlm.recipe.schema import Lora, ModelSection, Quantization
from vlm.weights.base_files import BaseFiles
from vlm.weights.checkpoint import DESCRIPTION, Checkpoint, Conventions, Origin, find_checkpoint
from vlm.weights.folder import Folder
from vlm.weights.four_bit import kind_of, packed_for, quantize_layers
from vlm.weights.lazy import Weights, adapted_layers, drawn, is_adapter, merged, read_shards
from vlm.weights.peft.model import AS_STORED, Adapted
from vlm.weights.pretrained import Pretrained, Trained, base_files_from, open_bases, open_tokenizer, starting_weights

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class ModelSource:
    config: AnyConfig
    processor: Processor
    bases: Mapping[str, Pretrained]  # by part; the others are drawn from the seed
    seed: int = 0
    lora: Lora | None = None  # of the adapters among `weights`
    trained_parts: frozenset[str] = frozenset()  # whose own weights differ from the origin's
    quantize: Quantization | None = None
    has_weights: bool = False  # whether they are known to be at hand

    def is_new(self, part: str) -> bool:
        """Whether a part starts from random weights."""
        return part in self.config.part_names and part not in self.bases

    @cached_property
    def weights(self) -> Weights:
        """Checked against the config, and not yet read."""
        return starting_weights(self.config, self.bases, self.seed)

    @cached_property
    def origin(self) -> Origin:
        parts = {part: base.reference(part) for part, base in self.bases.items()}
        base = self.bases["language"] if self._is_one_base else None
        # transformers would apply an adapter that lies beside the weights.
        return Origin(parts=parts, seed=self.seed, is_stock=isinstance(base, Folder) and not base.location.has_adapter)

    @property
    def conventions(self) -> Conventions:
        own = self.bases["language"].conventions if "language" in self.bases else Conventions()
        return own if self._is_one_base or isinstance(self.config, StockConfig) else Conventions(sampling=own.sampling)

    @property
    def files(self) -> list[Path]:
        """Those with the named models' own weights."""
        return sorted({file for base in self.bases.values() for file in base.files})

    @property
    def base_files(self) -> BaseFiles:
        return base_files_from(self.bases)

    @property
    def is_quantized(self) -> bool:
        """Whether the decoder comes in 4 bits, or is rounded to them."""
        if self.quantize or "language" not in self.bases:
            return self.quantize is not None
        if not self.has_weights:
            return self.bases["language"].is_four_bit
        return any(kind_of(each) for name, each in self.weights.items() if part_of(name) == "language")

    def new_model(self, lora: Lora | None = None, tp: TensorParallel = ALONE, stage: Stage | None = None) -> AnyModel:
        """On the meta device. Before there are weights, a 4-bit folder is taken to have all its layers so."""
        model = new_model(self.config, tp, stage, lora)
        if self.is_quantized:
            weights = self.weights if self.has_weights else {}
            quantize_layers(model, weights, to_nf4=self.quantize is not None or not self.has_weights)
        return model

    def with_weights(self) -> Self:
        """Downloads and checks them. Whatever is wrong with the model is raised here, before any weight is loaded."""
        source, decoder = replace(self, has_weights=True), self.bases.get("language")
        if decoder is not None and isinstance(self.config, ModelConfig) and self._has_stray_head(decoder):
            warn_once(f"{decoder.name} says that its head is tied, but stores a different one. It is loaded untied.")
            source = replace(source, config=self.config.replace(language=self.config.language.replace(tied=False)))
        weights = source.weights
        for part, base in self.bases.items():
            if unused := sorted(name for name in base.weights if part_of(name) == part and name not in weights):
                warn_once(f"model.{part} leaves out {len(unused)} tensors of {base.name}, such as {unused[0]}.")
        # The bases keep what these read, since their files may be gone by the time of a checkpoint.
        _ = source.origin, source.conventions, source.base_files
        return source

    def fill(self, model: AnyModel) -> None:
        """Writes this rank's shard of every tensor of a materialised model or stage. New adapters are drawn."""
        adapters = {name: each.spec for name, each in declared(model).items() if is_adapter(name) and self.lora is None}
        read_into(model, self.weights | drawn(adapters, self.seed), "The model")

    def require_start_of(self, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint whose training started from other settings or weights."""
        if self.config != checkpoint.description.config:
            raise InputError(
                f"The recipe's model no longer has the settings in {checkpoint.folder / DESCRIPTION}. "
                "Name the model that this run started from, or start again with another output folder."
            )
        then, now = checkpoint.description.origin, self.origin
        for part in sorted({part_of(name) for name in self.weights if name not in checkpoint.description.shapes}):
            old, new = then.parts.get(part), now.parts.get(part)
            if (old.fingerprint if old else then.seed) != (new.fingerprint if new else now.seed):
                source = old or f"random ones from seed {then.seed}"
                raise InputError(
                    f"{checkpoint.folder} was trained on other frozen {part} weights than the recipe now gives "
                    f"({source}, as it was then). Name those in the recipe, or start again with another output folder."
                )

    @property
    def _is_one_base(self) -> bool:
        """Whether the model is the decoder's base, with nothing added, left out or changed."""
        decoder = self.bases.get("language")
        if decoder is None or self.is_new("projector"):
            return False
        own = decoder.parts.model_dump()
        if self._has_stray_head(decoder):
            own["language"]["tied"] = False
        return own == self.config.model_dump()

    @staticmethod
    def _has_stray_head(decoder: Pretrained) -> bool:
        parts = decoder.parts
        return (
            isinstance(parts, Parts) and parts.language is not None and parts.language.tied and HEAD in decoder.weights
        )


class TrainedSource(ModelSource):
    """A checkpoint as it was trained, with its adapters apart."""

    bases: Mapping[str, Trained]

    @cached_property
    def weights(self) -> Weights:
        return self.bases["language"].whole_weights

    @cached_property
    def origin(self) -> Origin:
        return self.bases["language"].checkpoint.description.origin

    @property
    def conventions(self) -> Conventions:
        """Its export takes the names that every program reads."""
        own = self.bases["language"].conventions
        is_new = isinstance(self.config, ModelConfig) and is_new_tower_naming(self.config, own.prefixes)
        return own.replace(prefixes={}) if is_new else own


class AdaptedSource(ModelSource):
    """A folder of peft, with its adapters apart."""

    bases: Mapping[str, Adapted]

    @cached_property
    def weights(self) -> Weights:
        return self.bases["language"].whole_weights

    @cached_property
    def origin(self) -> Origin:
        """The model that they were trained on."""
        return Origin(parts={part: adapted.base.reference(part) for part, adapted in self.bases.items()})


def describe_model(section: ModelSection, seed: int = 0) -> ModelSource:
    bases = open_bases(section)
    tokenizer = open_tokenizer(section.tokenizer) if section.tokenizer else None
    config, processor = compose(section, bases, tokenizer)
    is_published = "language" in bases and bases["language"].is_four_bit  # and so taken as it is
    return ModelSource(config, processor, bases, seed, quantize=None if is_published else section.quantize)


def resolve_model(section: ModelSection, seed: int = 0) -> ModelSource:
    return describe_model(section, seed).with_weights()


def open_model(name: str | Path, max_tiles: int | None = None) -> ModelSource:
    """A run at its newest state, a checkpoint, a folder of transformers or of peft, or a hub id."""
    if (checkpoint := find_checkpoint(user_path(name))) is None:
        source = resolve_model(ModelSection(pretrained=str(name), max_tiles=max_tiles))
        if isinstance(source.bases["language"], Adapted):
            return AdaptedSource(source.config, source.processor, source.bases, lora=AS_STORED, has_weights=True)
        return source
    if checkpoint.state.get("template") == "plain":
        warn_once(f"{name} was trained with data.template=plain, and has not learned to answer in a chat template.")
    trained, stored = Trained(str(name), checkpoint), checkpoint.description
    processor = load_processor(trained.processor_folder, stored.config, max_tiles)
    bases = dict.fromkeys(stored.config.part_names, trained)
    source = TrainedSource(
        stored.config,
        processor,
        bases,
        stored.origin.seed,
        stored.lora,
        frozenset(stored.trained_parts),
        stored.quantize,
        has_weights=True,
    )
    _ = source.weights  # raises if its base has changed
    return source


def load_model(
    name: str | Path, precision: str = "auto", device: torch.device | str | None = None, max_tiles: int | None = None
) -> tuple[AnyModel, Processor]:
    """A model for inference on one device. `auto` is bf16 on a GPU that has it, else fp32."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    precision = resolve_precision(precision, device)
    source = open_model(name, max_tiles)
    return build_model(source, precision, device, str(name)), source.processor


def resolve_precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp32"
    if precision not in PRECISIONS:
        raise InputError(f"The precision cannot be {precision}. Choose from: auto, {', '.join(PRECISIONS)}.")
    return precision


def build_model(source: ModelSource, precision: str, device: torch.device, name: str, merge: bool = True) -> AnyModel:
    """Without `merge` adapters always stay apart, and a layer whose `lora_scale` is None runs without its own."""
    model = source.new_model()
    # Merged adapters are faster, but bf16 would round much of a small update away, and 4 bits all of it.
    in_four_bits = {name: each for name, each in model.linears().items() if each.four_bit}
    apart = in_four_bits if merge and precision == "fp32" else model.adaptable()
    weights = merged(source.weights, source.lora, apart)
    for layer in adapted_layers(weights):
        assert source.lora is not None
        apart[layer].adapt(weights[f"{layer}.lora_a"].shape[-2], source.lora.scale)
    model.redeclare()
    materialize(model, device, PRECISIONS[precision])
    read_into(model, weights, name)
    if isinstance(model, Model) and model.vision is not None and precision == "bf16" and has_kernel(device):
        fuse_frozen(model.vision)
    return model.eval().requires_grad_(False)


def read_into(model: AnyModel, weights: Weights, where: str) -> None:
    read_shards(shards(model), weights | packed_for(model, weights), where)
    if isinstance(model, StockModel):
        names = (model.skeleton.named(path) for path, _ in model.stock.named_buffers(remove_duplicate=False))
        model.stored_buffers = {name: weights[name].read().clone() for name in names if name in weights}

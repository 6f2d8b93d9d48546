"""Writes a model as a folder that stock transformers loads."""

from pathlib import Path
from typing import Any

import torch

from vlm.checkpoint.blueprint import Blueprint
from vlm.checkpoint.huggingface.composites import COMPOSITES, write_composite
from vlm.checkpoint.huggingface.decoders import DECODERS, write_decoder
from vlm.checkpoint.huggingface.naming import file_naming
from vlm.checkpoint.lazy import Weights, computed, times
from vlm.checkpoint.saved import save_processor
from vlm.checkpoint.specs import EMBEDDING, HEAD, POOLING_HEAD
from vlm.checkpoint.tensor_files import write_json, write_shards
from vlm.config.architecture import ModelConfig, ProjectorConfig
from vlm.console import warn_once
from vlm.language.parametrisation import folding_factors
from vlm.model import Model


def model_type_of(blueprint: Blueprint) -> str:
    config = blueprint.config
    return blueprint.conventions.model_type or (config.projector.form if config.projector else config.language.family)


def write_model(folder: Path, blueprint: Blueprint, weights: Weights, dtype: torch.dtype | None) -> None:
    """`weights` have no adapters. Each keeps its own dtype unless one is given."""
    model_type = model_type_of(blueprint)
    config, weights = _in_their_form(blueprint.config, weights)
    settings = _settings(blueprint, config, model_type, weights)
    theirs = file_naming(config, model_type, blueprint.conventions.prefixes).join(weights)
    if dtype is not None:
        theirs = {name: tensor.to(dtype) for name, tensor in theirs.items()}
    # transformers loads everything in the one dtype named here, so a mixture asks for the one that loses nothing.
    dtypes = {tensor.dtype for tensor in theirs.values()}
    settings["dtype"] = str(dtypes.pop() if len(dtypes) == 1 else torch.float32).removeprefix("torch.")

    save_processor(blueprint.processor, folder, blueprint.conventions.sampling)
    write_json(folder / "config.json", settings)
    write_shards(folder, theirs)


def _settings(blueprint: Blueprint, config: ModelConfig, model_type: str, weights: Weights) -> dict[str, Any]:
    processor = blueprint.processor
    if config.vision is None:
        settings = text = write_decoder(config.language)
        architecture = DECODERS[model_type].architecture
    else:
        pooling = any(name.startswith(POOLING_HEAD) for name in weights)
        settings = write_composite(config, model_type, processor.image_token_id, pooling)
        text, architecture = settings["text_config"], COMPOSITES[model_type].projector.architecture
        settings["pad_token_id"] = None
        if config.language.family == "mamba":
            warn_once("transformers 5.27 runs a vision-language model with a Mamba decoder, but 5.17 does not.")
    # The config names no pad token, since transformers would never train that token's embedding.
    text |= {"bos_token_id": processor.tokenizer.bos_token_id, "eos_token_id": processor.eos_id}
    return {"architectures": [architecture], **settings}


def _in_their_form(config: ModelConfig, weights: Weights) -> tuple[ModelConfig, Weights]:
    """The same function, with nothing that their classes have no place for."""
    if config.language.mup:
        factors = folding_factors(Model(config).language, config.language)
        weights = {name: times(each, factors.get(name.removeprefix("language."), 1)) for name, each in weights.items()}
        config = config.replace(language=config.language.replace(mup=False))
    if config.vision is None or config.projector is None:
        return config, weights
    vision, projector, language = config.vision, config.projector, config.language
    if projector.standardize:
        weights = _fold_statistics(weights, projector)
    if projector.form == "idefics3":  # it reads the last block, and has no pooling head
        unread = (POOLING_HEAD, *(f"vision.blocks.{index}." for index in range(projector.tower_blocks, vision.layers)))
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith(unread)}
        vision = vision.replace(layers=projector.tower_blocks)
    if language.tied and language.family in DECODERS and DECODERS[language.family].names["embedding"] != "embed_tokens":
        # Their vision-language models can tie the head only to an embedding of that name.
        weights, language = weights | {HEAD: weights[EMBEDDING]}, language.replace(tied=False)
    return config.replace(vision=vision, language=language), weights


def _fold_statistics(weights: Weights, projector: ProjectorConfig) -> Weights:
    """W·(x − mean)/std is (W/std)·x less a constant, which goes into W's bias or that of the norm before it."""
    folded = dict(weights)
    mean, std = (folded.pop(f"projector.{name}").read().double() for name in ("mean", "std"))
    linear = weights["projector.fc1.weight"]

    def scaled() -> torch.Tensor:
        return linear.read().double() / std.repeat(projector.shuffle**2)

    folded["projector.fc1.weight"] = computed(linear.shape, scaled)
    if projector.form == "idefics3":
        name, shift = "vision.norm.bias", mean
    else:
        name, shift = "projector.fc1.bias", scaled() @ mean
    folded[name] = computed(shift.shape, lambda: weights[name].read().double() - shift)
    return folded

"""A model's processor, read from its folder or put together from parts. Both stand on transformers' own."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from tokenizers import AddedToken

from vlm.console import quiet, warn_once
from vlm.data.loader import Collator, TileCollator
from vlm.data.processor.jinja import accepting_images, accepting_strings, default_template
from vlm.data.processor.learned import Learned
from vlm.data.processor.processor import Processor, template_of
from vlm.data.processor.tokenizer import checked, first_line, load_tokenizer, start_ids
from vlm.errors import InputError
from vlm.files import optional_json, write_json
from vlm.models.boxes import notation_of
from vlm.models.config import AnyConfig, ModelConfig
from vlm.models.families import COMPOSABLE, FAMILIES
from vlm.models.family import IMAGE_TOKEN, Family
from vlm.models.image_cap import capped
from vlm.models.language import DECODERS
from vlm.models.qwen_media import AnySizeMedia
from vlm.models.stock.batches import StockCollator
from vlm.models.stock.config import StockConfig
from vlm.models.stock.processor import read_processor, stock_processor
from vlm.recipe.schema import ImageFit

if TYPE_CHECKING:
    from transformers import ProcessorMixin, TokenizersBackend


def load_processor(
    folder: Path,
    config: AnyConfig,
    max_tiles: int | None = None,
    image_fit: ImageFit | None = None,
    max_image_tokens: int | None = None,
) -> Processor:
    stops = optional_json(folder / "generation_config.json").get("eos_token_id")
    stops = (stops,) if isinstance(stops, int) else tuple(stops or ())
    if not config.has_tower:
        return Processor(load_tokenizer(folder), None, stops, Learned.read(folder))
    if isinstance(config, StockConfig):
        stock, native = read_processor(folder), COMPOSABLE.get(config.theirs.model_type)
        if image_fit is not None or (max_tiles is not None and native is None):
            key = "image_fit" if image_fit else "max_tiles"
            raise InputError(f"This model's own processor shapes its images. Remove {key}; max_image_tokens caps them.")
        if max_tiles is not None and native is not None:
            native.cap_tiles(stock, max_tiles)
        return stock_processor(stock, config, stops, Learned.read(folder), max_image_tokens)
    assert config.vision is not None and config.projector is not None
    family, size = FAMILIES[config.projector.form], config.vision.image_size
    stock = _read_stock(folder, family)
    if (tile := family.fit_processor(stock, config, image_fit)) != (size, size):
        raise InputError(
            f"The processor of {folder} makes images of {tile[1]}×{tile[0]} pixels, but its tower takes "
            f"{size}×{size}. Correct the size in the processor's settings."
        )
    if max_tiles is not None:
        family.cap_tiles(stock, max_tiles)
    media, learned = family.media(stock, config.tokens_per_tile), Learned.read(folder)
    media.notation = notation_of(family.form)
    if isinstance(media, AnySizeMedia):
        media.positions_per_second = config.projector.positions_per_second
        learned = capped(media.resizer, lambda: media.count, learned, max_image_tokens)
    elif max_image_tokens is not None:
        with quiet():  # a model that has a single tile is within the cap
            family.cap_tiles(stock, tiles_within(max_image_tokens, config))
    return Processor(stock, media, stops, learned)


def tiles_within(max_image_tokens: int, config: ModelConfig) -> int:
    if max_image_tokens < config.tokens_per_tile:
        raise InputError(
            f"This model needs {config.tokens_per_tile:,} tokens for an image. Raise model.max_image_tokens."
        )
    return max_image_tokens // config.tokens_per_tile


def compose_processor(
    tokenizer: TokenizersBackend,
    config: ModelConfig,
    tower_folder: Path | None = None,
    image_fit: ImageFit | None = None,
) -> Processor:
    """Only a tower adds tokens, and `tokenizer` is left as it is."""
    if (own := template_of(tokenizer)) and (template := accepting_strings(own, tokenizer.special_tokens_map)) != own:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.chat_template = template
    if config.projector is None:
        name = config.language.family
        if (rules := DECODERS[name].tokenizer) and not type(tokenizer).__name__.startswith(rules):
            warn_once(
                f"transformers' AutoTokenizer applies {rules}'s rules to any tokenizer beside a {name} model. To get "
                "the ids of this one from an export, load it with TokenizersBackend.from_pretrained."
            )
        return Processor(tokenizer)
    family, tokenizer = COMPOSABLE[config.projector.form], copy.deepcopy(tokenizer)
    template = template_of(tokenizer) or default_template(bool(start_ids(tokenizer)))
    tokenizer.chat_template = accepting_images(template, IMAGE_TOKEN)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    new_tokens = (IMAGE_TOKEN, *family.own_tokens)
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in new_tokens], True)
    stock = family.new_processor(tokenizer, config, image_settings(tower_folder) if tower_folder else {}, image_fit)
    return Processor(stock, family.media(stock, config.tokens_per_tile))


def collator_for(config: AnyConfig, processor: Processor, dtype: torch.dtype, may_use_gpu: bool = False) -> Collator:
    """`dtype` is the one that the model computes in."""
    if isinstance(config, StockConfig):
        return StockCollator(config, processor, dtype)
    return TileCollator(processor.pixels_for_gpu if may_use_gpu and dtype.itemsize == 2 else processor.pixels)


def save_processor(processor: Processor, folder: Path, sampling: Mapping[str, Any]) -> None:
    """The processor's files, and the generation settings, in which transformers keeps the stop tokens."""
    processor.save(folder)
    tokenizer = processor.tokenizer
    pad = processor.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": list(processor.stop_ids), "pad_token_id": pad}
    write_json(folder / "generation_config.json", {**tokens, **sampling})


def image_settings(folder: Path) -> dict[str, Any]:
    nested = optional_json(folder / "processor_config.json").get("image_processor")
    return nested or optional_json(folder / "preprocessor_config.json")


def _read_stock(folder: Path, family: Family) -> ProcessorMixin:
    # Families that build the same projector may differ in their processors, as SmolVLM2's takes video.
    named = optional_json(folder / "processor_config.json").get("processor_class")
    is_kin = any(each.processor_class == named and each.media is family.media for each in FAMILIES.values())
    kind = getattr(transformers, str(named) if is_kin else family.processor_class)
    try:
        stock = kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises the base class for a damaged file
        raise InputError(
            f"No processor can be loaded from {folder}: {first_line(error)} Save the model's processor there too."
        ) from None
    checked(stock.tokenizer, folder)
    if stock.image_token not in stock.tokenizer.get_added_vocab():
        raise InputError(f"The tokenizer of {folder} lacks the image token {stock.image_token}. Save the model's own.")
    template = template_of(stock) or template_of(stock.tokenizer)
    if template is not None and stock.image_token not in template and "image" not in template:
        template = accepting_images(template, stock.image_token)  # it is the language model's
    stock.chat_template = template
    return stock

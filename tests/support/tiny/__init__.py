"""Tiny random models of transformers' types, each with its real processor. Nothing here imports vlm."""

from pathlib import Path

import torch
import transformers
import yaml

from tests.support.tiny.config import default_config, merged, tiny_config, token_names
from tests.support.tiny.processor import build_processor
from tests.support.tiny.reference import Reference
from tests.support.tiny.tokenizer import FORMATS, build_tokenizer
from tests.support.tiny.weights import build_model

FAMILIES = (
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen3_vl_moe", "qwen3_5_moe", "gemma3", "gemma4"),
    *("internvl", "llava_next", "llava_onevision", "mistral3", "lfm2_vl", "glm4v", "paligemma", "idefics2"),
)
LANGUAGE_MODELS = ("gemma2", "gemma3_text", "phi", "granite", "mixtral", "lfm2", "gpt_neox", "qwen3_5_text", "bert")
TYPES = yaml.safe_load(Path(__file__).with_name("types.yaml").read_text(encoding="utf-8"))


class NoTinyModel(Exception):
    """No tiny model of a type could be built that runs in transformers."""


def save_tiny(model_type: str, folder: Path | str, **config_changes) -> Path:
    """Writes the same model every time. A mapping is merged into its section: `text_config={"sliding_window": 8}`."""
    entry = TYPES.get(model_type, {})
    if model_type in FAMILIES + LANGUAGE_MODELS:
        return _save(model_type, entry, folder, config_changes)
    if "lacks" in entry:
        raise NoTinyModel(f"{model_type}: {entry['lacks']}")
    try:
        Reference(_save(model_type, entry, folder, config_changes)).exercise()
    except Exception as error:
        raise NoTinyModel(f"{model_type}: {type(error).__name__}: {error}") from error
    return Path(folder)


def save_long_rope(folder: Path, short: int) -> Path:
    """A decoder whose frequencies change for a whole call once one of its sequences is longer than `short`."""
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "original_max_position_embeddings": short}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "factor": 4.0, **factors}
    return save_tiny("phi", folder, rope_parameters=rope)


def _save(model_type: str, entry: dict, folder: Path | str, config_changes: dict) -> Path:
    form = FORMATS[entry.get("format", "chatml")]
    default = default_config(model_type, entry.get("sections", {}))
    tokenizer = build_tokenizer(form, token_names(default), entry.get("names", {}), entry.get("special", []))
    if model_type in LANGUAGE_MODELS:
        auto, processor = transformers.AutoModelForCausalLM, tokenizer
    else:
        auto, processor = transformers.AutoModelForImageTextToText, build_processor(model_type, entry, tokenizer)
    config = tiny_config(default, tokenizer, merged(entry.get("config", {}), config_changes))
    with torch.random.fork_rng(devices=[]):
        model = build_model(auto, config)
    stops = tokenizer.convert_tokens_to_ids(form.get("stops", [tokenizer.eos_token]))
    model.generation_config = transformers.GenerationConfig(
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=stops if len(stops) > 1 else stops[0],
        pad_token_id=tokenizer.pad_token_id,
    )
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Path(folder)

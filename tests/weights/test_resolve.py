"""From a recipe's `model` section to weights, and what is said when that cannot be done."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from tests.support.models import assemble, copies
from tests.support.stock import (
    assert_close,
    batch_of,
    build,
    disturb,
    edit_json,
    edit_tensors,
    examples_for,
    load_stock,
    save_step,
    stock_logits,
    stored_tensors,
)
from vlm.errors import InputError
from vlm.models.families import EMBEDDING, HEAD
from vlm.nn.parameters import shards
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import TensorParallel
from vlm.recipe.schema import Lora, ModelSection
from vlm.weights import tensor_files as files
from vlm.weights.pretrained import open_pretrained
from vlm.weights.source import load_model, open_model, resolve_model


def resolve(seed=0, **section):
    as_text = {key: value if isinstance(value, dict | int) else str(value) for key, value in section.items()}
    return resolve_model(ModelSection(**as_text), seed)


def tensors_of(source):
    return {name: shard.tensor for name, shard in shards(build(source)).items()}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def renamed(prefixes):
    def rename(name):
        old = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return prefixes.get(old, "") + name.removeprefix(old)

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("language", ["gpt2", "mamba", "llama3", None])
def test_ranks_and_stages_get_shards_of_the_same_weights(stock, language):
    source = resolve(language={"base": str(stock(language)) if language else "llama-tiny"}, vision="vit-tiny")
    lora, layers = Lora(rank=2), source.config.language.layers
    stages = Stage(range(1), last=False), Stage(range(1, layers), first=False)
    ranks = [build(source, lora, tp=TensorParallel(3, rank), stage=stage) for rank in range(3) for stage in stages]
    whole = {name: shard.tensor for name, shard in shards(build(source, lora)).items()}
    assert_equal(assemble([copies(shards(model)) for model in ranks]), whole)


def test_a_rank_reads_only_its_shard(stock, monkeypatch):
    read, laid_out = {}, files._laid_out

    def watched(name, tensor):
        return replace(tensor, fetch=lambda region: read.setdefault(name, tensor.fetch(region)))

    monkeypatch.setattr(files, "_laid_out", lambda *given: {n: watched(n, t) for n, t in laid_out(*given).items()})
    monkeypatch.setattr(files, "SAMPLE_BYTES", 0)
    build(resolve(language=stock("llama")), tp=TensorParallel(2, 1), stage=Stage(range(1), last=False))
    assert read["model.layers.0.mlp.down_proj.weight"].shape == (32, 24)
    assert not [name for name in read if "layers.1" in name or "lm_head" in name]


def test_random_weights_follow_from_the_seed():
    first, again, other = (tensors_of(resolve(seed, language="gpt2-tiny")) for seed in (0, 0, 1))
    assert_equal(first, again)
    assert not torch.equal(first[EMBEDDING], other[EMBEDDING])


def test_image_tokens_take_spare_rows_or_new_ones_at_the_mean(stock, stock_copy):
    assert resolve(language=stock("llama"), vision="vit-tiny").config.language.vocab_size == 267
    full = stock_copy("llama")
    edit_json(full / "config.json", vocab_size=260)
    edit_tensors(full, lambda tensors: {name: tensor[:260] for name, tensor in tensors.items()})
    assert resolve(language=full).config.language.vocab_size == 260

    source = resolve(language=full, vision="vit-tiny")
    assert (source.is_new("language"), source.is_new("projector")) == (False, True)
    for ours, theirs in ((EMBEDDING, "model.embed_tokens.weight"), (HEAD, "lm_head.weight")):
        old = stored_tensors(full)[theirs]
        added = old.mean(0).expand(source.processor.vocab_size - 260, -1)
        torch.testing.assert_close(tensors_of(source)[ours], torch.cat([old, added]))


@pytest.mark.parametrize(
    ("vision", "form", "blocks"),
    [
        ({}, "idefics3", 2),
        ({"family": "clip"}, "llava", 1),
        ({"image_size": 24}, "llava", 2),
        ({"image_size": 38, "patch_size": 1}, "llava", 2),
    ],
)
def test_the_default_projector_is_one_that_exports(vision, form, blocks):
    projector = resolve(language="llama-tiny", vision={"base": "vit-tiny", **vision}).config.projector
    assert (projector.form, projector.tower_blocks, projector.standardize) == (form, blocks, True)


def test_a_base_with_overrides(stock):
    whole = tensors_of(resolve(language=stock("qwen2")))
    cut = tensors_of(resolve(language={"base": str(stock("qwen2")), "layers": 1, "tied": False}))
    assert_equal(cut, {name: whole[name] for name in whole if "blocks.1" not in name} | {HEAD: whole[EMBEDDING]})
    with pytest.raises(InputError, match=r"no weights for language\.blocks\.2"):
        resolve(language={"base": str(stock("qwen2")), "layers": 3})
    with pytest.raises(InputError, match=r"shape \(48, 32\), not \(64, 32\)"):
        resolve(language={"base": str(stock("qwen2")), "mlp_width": 64})


def test_a_run_is_a_start_for_the_next_with_its_adapters_merged(stock, tmp_path):
    first, lora = resolve(language=stock("llama"), vision="vit-tiny", seed=3), Lora(rank=2)
    model = build(first, lora)
    save_step(tmp_path / "one", 1, disturb(model, ["vision"]), first, lora)
    batch = batch_of(first, examples_for(first))

    second = resolve(pretrained=tmp_path / "one")
    assert second.lora is None and not any(map(second.is_new, ["vision", "projector", "language"]))
    assert_close(build(second).logits(batch), model.logits(batch))
    assert_close(load_model(tmp_path / "one")[0].logits(batch), model.logits(batch))
    rounded = load_model(tmp_path / "one", "bf16")[0].logits(batch)
    assert (rounded - model.logits(batch)).norm() < 0.05 * rounded.norm()

    model = build(second)
    save_step(tmp_path / "two", 1, disturb(model, ["vision", "language"]), second)
    with torch.no_grad():  # a tower that needs no gradient rounds its GELU differently
        assert_equal(build(open_model(tmp_path / "two")).logits(batch), model.logits(batch))


def test_a_pretraining_run_becomes_the_language_side(tmp_path):
    text = resolve(language="mamba-tiny")
    moved = disturb(build(text))
    save_step(tmp_path, 1, moved, text)
    assert_equal(tensors_of(resolve(language=tmp_path, vision="vit-tiny"))[EMBEDDING][:260], moved[EMBEDDING].tensor)


@pytest.mark.parametrize(
    "prefixes",
    [
        {"vision_tower.": "vision_tower.vision_model."},
        {"vision_tower.": "model.vision_tower.vision_model.", "multi_": "model.multi_"}
        | {"language_model.model.": "model.language_model.", "language_model.lm_head.": "lm_head."},
        {"vision_tower.": "model.vision_tower."},
    ],
)
def test_older_and_newer_llava_names(stock, stock_copy, prefixes):
    edit_tensors(folder := stock_copy("llava"), renamed(prefixes))
    assert_equal(tensors_of(open_model(folder)), tensors_of(open_model(stock("llava"))))


def test_a_sparse_old_llava_config(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 1024, "image_size": 336, "patch_size": 14}
    vision |= {"intermediate_size": 4096, "num_attention_heads": 16, "num_hidden_layers": 24, "vocab_size": 32000}
    text = {"model_type": "llama", "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "vocab_size": 32064}
    config = {"model_type": "llava", "text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    parts = open_pretrained(str(tmp_path)).parts
    assert (parts.language.width, parts.language.layers, parts.language.mlp_width) == (4096, 32, 11008)
    assert (parts.vision.activation, parts.projector.tower_blocks) == ("quick_gelu", 23)


@pytest.mark.parametrize("head", ["same", "alone", "different"])
def test_a_tied_head_that_is_stored(stock, stock_copy, head):
    def add_head(tensors):
        embedding = (tensors.pop if head == "alone" else tensors.get)("model.embed_tokens.weight")
        return tensors | {"lm_head.weight": embedding * (2 if head == "different" else 1)}

    edit_tensors(folder := stock_copy("qwen2"), add_head)
    source = open_model(folder)
    assert source.config.language.tied == (head != "different")
    examples = examples_for(source)
    expected = stock_logits(load_stock(stock("qwen2")), source, examples) * (2 if head == "different" else 1)
    assert_close(build(source).logits(batch_of(source, examples)), expected)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {"model_type": "gemma2"}, "gemma2"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "linear"),
        ("llama", {"rope_parameters": None, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"intermediate_size": 64}, r"mlp\.gate_proj\.weight with shape \(48, 32\)"),
        ("llama", {"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
        (
            "qwen2",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "use_sl",
        ),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("llava", {"vision_feature_layer": [-2, -1]}, "vision_feature_layer"),
        ("llava", {"text_config": {"model_type": "gemma"}}, "gemma decoder"),
        ("llava", {"vision_config": {"model_type": "pixtral"}}, "pixtral tower"),
        ("llava", {"mm_vision_tower": "clip"}, "llava-hf"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(stock_copy, name, changes, named):
    edit_json((folder := stock_copy(name)) / "config.json", **changes)
    with pytest.raises(InputError, match=named):
        resolve(pretrained=folder, implementation="native")


def test_dropout_and_unused_tensors_are_reported(stock_copy, warnings):
    extras = {"score.weight": torch.ones(2), "transformer.h.0.attn.bias": torch.ones(2)}
    edit_tensors(folder := stock_copy("gpt2"), lambda tensors: tensors | extras)
    resolve(language=folder)
    assert len(warnings) == 2 and "dropout" in warnings[0]
    assert "1 tensors" in warnings[1] and "score.weight" in warnings[1]


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda weights: weights.rename(weights.with_name("pytorch_model.bin")), "only as a pickle"),
        (lambda weights: weights.write_bytes(weights.read_bytes()[:-9]), "not a whole safetensors file"),
        (lambda weights: weights.unlink(), "has no model.safetensors"),
        (lambda weights: weights.with_name("config.json").unlink(), "has no config.json"),
        (lambda weights: weights.with_name("config.json").write_text("{"), "config.json cannot be read"),
    ],
)
def test_a_damaged_folder(stock_copy, damage, named):
    damage((folder := stock_copy("llama")) / "model.safetensors")
    with pytest.raises(InputError, match=named):
        resolve(language=folder)


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"language": "lama-tiny"}, r"Did you mean llama-tiny\?"),
        ({"language": "/no/such/folder"}, "does not exist"),
        ({"language": {"base": "llama-tiny", "layer": 2}}, r"model\.language: .*Did you mean layers\?"),
        ({"vision": "vit-tiny", "vision_layer": 3}, "has 2 blocks"),
        ({"vision": "vit-tiny", "pixel_shuffle": 3}, "does not divide"),
        ({"vision": "vit-tiny", "pixel_shuffle": 2, "projector": "llava"}, "no pixel shuffle"),
        ({"vision": "clip-l-336", "projector": "idefics3"}, "needs a SigLIP tower"),
        ({"projector": "llava"}, "needs a tower"),
    ],
)
def test_a_wrong_model_section(section, named):
    with pytest.raises(InputError, match=named):
        resolve(**{"language": "llama-tiny", **section})


def test_a_part_that_the_folder_does_not_have(stock):
    for section, named in [
        ({"language": stock("clip")}, "has no decoder"),
        ({"language": "llama-tiny", "vision": stock("llama")}, "has no tower"),
        ({"pretrained": stock("clip")}, "only a tower"),
    ]:
        with pytest.raises(InputError, match=named):
            resolve(**section)


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
@pytest.mark.parametrize("size", [16, 48])
@torch.no_grad()
def test_a_tower_at_another_size_equals_transformers_interpolation(family, size, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{family}VisionConfig")(image_size=32, patch_size=8, **shape)
    theirs = getattr(transformers, f"{family}VisionModel")(config)
    theirs.save_pretrained(tmp_path)
    vision = {"base": str(tmp_path), "image_size": size, "mean": [0, 0, 0], "std": [1, 1, 1]}
    ours = build(resolve(vision=vision, language="llama-tiny", projector="llava", vision_layer=1)).vision
    pixels = torch.randint(256, (2, 3, size, size), dtype=torch.uint8)
    expected = theirs(pixels / 255, interpolate_pos_encoding=True, output_hidden_states=True).hidden_states[1]
    assert_close(ours(pixels), expected[:, -((size // 8) ** 2) :])

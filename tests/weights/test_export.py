"""Stock transformers and peft load what we export, and compute what we compute."""

import json

import peft
import pytest
import torch
import transformers
from safetensors import SafetensorError

from tests.support.compare import assert_same_tensors
from tests.support.generators import generate
from tests.support.stock import (
    COMPOSITES,
    DECODERS,
    assert_close,
    batch_of,
    build,
    conversation,
    disturb,
    edit_json,
    examples_for,
    load_stock,
    picture,
    save_step,
    stock_logits,
    stock_loss,
    stored_tensors,
    write_stock,
)
from vlm.errors import InputError, RunError
from vlm.models.families import Naming
from vlm.recipe.schema import Lora, ModelSection
from vlm.weights import tensor_files
from vlm.weights.export import export_model
from vlm.weights.saving import consolidate, latest_checkpoint
from vlm.weights.source import load_model, open_model, resolve_model

pytestmark = pytest.mark.slow
SMALL = {"width": 32, "layers": 2}
LLAMA = SMALL | {"heads": 4, "mlp_width": 48}


def trained(run, section, lora=None, frozen=("vision",)):
    source = resolve_model(ModelSection(**section))
    model = build(source, lora)
    save_step(run, 1, disturb(model, frozen), source, lora)
    return source, model


@torch.no_grad()
def assert_same_logits(theirs, source, model):
    examples = examples_for(source)
    assert_close(stock_logits(theirs, source, examples), model.logits(batch_of(source, examples)))


def assert_same_bits(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


@pytest.mark.parametrize("name", [*DECODERS, *COMPOSITES])
def test_import_then_export_returns_every_bit(tmp_path, name):
    original = write_stock(name, tmp_path / "original", torch.bfloat16, max_shard_size="30KB")
    exported = export_model(original, tmp_path / "exported")
    assert_same_bits(stored_tensors(exported), stored_tensors(original))
    assert json.loads((exported / "config.json").read_text())["dtype"] == "bfloat16"
    source = open_model(original)
    assert open_model(exported).config == source.config
    assert_same_logits(load_stock(exported), source, build(source))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2", "mamba"])
def test_decoders_trained_from_scratch(tmp_path, family):
    language = {"family": family, "vocab_multiple": 8, **(SMALL if family == "mamba" else LLAMA)}
    source, model = trained(tmp_path, {"language": language})
    exported = export_model(tmp_path, tmp_path / "exported")
    assert_same_logits(load_stock(exported), source, model)
    text = "Où  est\n\nle café? 123"
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    assert tokenizer(text).input_ids == list(text.encode()) and len(tokenizer) == source.processor.vocab_size


@pytest.mark.parametrize(
    ("language", "vision", "options"),
    [
        ("llama3", "siglip", {}),
        ("llama", "dinov2", {}),
        ("llama", "siglip", {"vision_layer": -2, "pixel_shuffle": 4}),
        ("qwen3", "siglip", {"projector": "llava", "vision_layer": 2}),
        ("mistral", "clip", {"image_fit": "pad"}),
        ("gpt2", "siglip-only", {}),
        ("gpt2", "clip-only", {}),
        (None, {"base": "vit-tiny", "family": "clip"}, {}),
        (None, {"base": "vit-tiny"}, {"image_fit": "crop"}),
    ],
)
def test_composed_models_answer_alike_in_stock_transformers(stock, tmp_path, language, vision, options):
    parts = {
        "language": str(stock(language)) if language else LLAMA,
        "vision": str(stock(vision)) if isinstance(vision, str) else vision,
    }
    source, model = trained(tmp_path, parts | options)
    exported = export_model(tmp_path, tmp_path / "exported")
    theirs, processor = load_stock(exported), transformers.AutoProcessor.from_pretrained(exported)
    assert_same_logits(theirs, source, model)

    content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[picture(0)], return_tensors="pt")
    prompt = source.processor.prompt(conversation(1, answer=None))
    assert inputs.input_ids[0].tolist() == prompt.ids.tolist()
    [answer] = generate(*load_model(tmp_path), [prompt], max_new_tokens=6)
    assert theirs.generate(**inputs, max_new_tokens=len(answer))[0, len(prompt) :].tolist() == answer


def test_trained_weights_stay_fp32_beside_frozen_bf16(tmp_path):
    original = write_stock("idefics3", tmp_path / "original", torch.bfloat16)
    trained(tmp_path, {"pretrained": str(original)})
    tensors = stored_tensors(exported := export_model(tmp_path, tmp_path / "exported"))
    assert all(each.dtype == (torch.bfloat16 if "vision" in name else torch.float32) for name, each in tensors.items())
    assert transformers.AutoModelForImageTextToText.from_pretrained(exported).dtype == torch.float32
    halved = stored_tensors(export_model(tmp_path, tmp_path / "halved", dtype="bf16"))
    assert_same_bits(halved, {name: tensor.bfloat16() for name, tensor in tensors.items()})


LORAS = [
    ("llama3", Lora(rank=2, alpha=5)),
    ("gpt2", Lora(rank=2, alpha=5)),
    ("gpt2", Lora(rank=2, targets=["q_proj", "v_proj"])),
    ("mamba", Lora(rank=2, targets=["in_z"])),
    ("idefics3", Lora(rank=2, parts=["language", "vision"])),
    ("llava", Lora(rank=2, parts=["language", "vision"], targets=["q_proj", "fc1"])),
    ("llava-dinov2", Lora(rank=2, parts=["language", "vision"], targets=["up_proj", "fc1"])),
]


@pytest.mark.parametrize(("name", "lora"), LORAS)
def test_a_lora_checkpoint_exports_merged_and_as_an_adapter(stock, tmp_path, name, lora):
    source, model = trained(tmp_path, {"pretrained": str(stock(name))}, lora)
    checkpoint = tmp_path / "checkpoints" / "step-000001"
    assert all(".lora_" in name or name.startswith("projector.") for name in stored_tensors(checkpoint))
    assert_same_logits(load_stock(export_model(checkpoint, tmp_path / "merged")), source, model)

    consolidate(latest_checkpoint(checkpoint.parent), tmp_path / "model")
    adapter = export_model(tmp_path, tmp_path / "adapter", adapter=True)
    assert peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path == str(stock(name))
    assert_same_logits(peft.PeftModel.from_pretrained(load_stock(stock(name)), adapter), source, model)


def test_an_adapter_that_peft_would_miss_is_refused(stock, tmp_path):
    trained(tmp_path, {"pretrained": str(stock("llava-dinov2"))}, Lora(rank=2, parts=["vision"]))
    with pytest.raises(InputError, match=r"peft cannot adapt .* of Dinov2Model"):
        export_model(tmp_path, tmp_path / "adapter", adapter=True)


def test_the_adapter_of_a_composed_model_brings_its_base(stock, tmp_path):
    source, model = trained(tmp_path, {"language": str(stock("llama")), "vision": "vit-tiny"}, Lora(rank=2))
    adapter = export_model(tmp_path, tmp_path / "adapter", adapter=True)
    base = load_stock(peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path)
    assert_same_logits(peft.PeftModel.from_pretrained(base, adapter), source, model)


def test_lora_has_the_loss_and_gradients_of_peft(stock, tmp_path):
    lora = Lora(rank=3, alpha=7, parts=["language", "vision"])
    source, model = trained(tmp_path, {"pretrained": str(stock("idefics3"))}, lora)
    adapter = export_model(tmp_path, tmp_path / "adapter", adapter=True)
    theirs = peft.PeftModel.from_pretrained(load_stock(stock("idefics3")), adapter, is_trainable=True)
    examples = examples_for(source)
    batch = batch_of(source, examples)
    loss, expected = model(batch), stock_loss(stock_logits(theirs, source, examples), batch)
    assert_close(loss, expected)
    loss.backward()
    expected.backward()

    naming = Naming(source.config, "idefics3").of_modules()
    endings = {"lora_a": "lora_A.default", "lora_b": "lora_B.default", "weight": "modules_to_save.default"}
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            layer, _, ending = name.rpartition(".")
            gradients[f"base_model.model.{naming.place(layer).name}.{endings[ending]}.weight"] = parameter.grad
    assert_same_tensors(gradients, {name: each.grad for name, each in theirs.named_parameters() if each.requires_grad})


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"do_sample": False, "temperature": 0.7}, {}),
        ({"do_sample": True, "temperature": 0.7, "repetition_penalty": 1.1}, {"do_sample": True, "temperature": 0.7}),
    ],
)
def test_generation_settings_are_valid_and_keep_the_stop_tokens(stock_copy, tmp_path, settings, kept):
    original = stock_copy("llama")
    edit_json(original / "generation_config.json", eos_token_id=[256, 258], **settings)
    trained(tmp_path, {"language": str(original)})
    generation = load_stock(export_model(tmp_path, tmp_path / "exported")).generation_config
    generation.validate(strict=True)
    assert generation.eos_token_id == [256, 258]
    assert {key: value for key, value in generation.to_diff_dict().items() if key in settings} == kept


@pytest.mark.parametrize(
    ("language", "named"),
    [
        (LLAMA | {"pattern": "am"}, "pattern: am"),
        (SMALL | {"family": "mamba", "norm": "layer"}, "norm: layer"),
        (SMALL | {"family": "mamba", "mlp_width": 8}, "mlp_width: 8"),
        (LLAMA | {"qk_norm": True}, "qk_norm: True"),
        (LLAMA | {"family": "gpt2", "kv_heads": 2}, "kv_heads: 2"),
        (LLAMA | {"family": "gpt2", "activation": "swiglu"}, "activation: swiglu"),
        (LLAMA | {"mlp_width": 0}, "mlp_width: 0"),
    ],
)
def test_what_transformers_cannot_express_is_refused_by_name(tmp_path, language, named):
    trained(tmp_path, {"language": language})
    with pytest.raises(InputError, match=named):
        export_model(tmp_path, tmp_path / "exported")
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoints"]


def test_adapters_that_peft_would_skip_are_refused(stock, tmp_path):
    trained(tmp_path, {"language": str(stock("mamba"))}, Lora(rank=2))
    with pytest.raises(InputError, match="peft cannot adapt"):
        export_model(tmp_path, tmp_path / "adapter", adapter=True)
    with pytest.raises(InputError, match="has no adapter"):
        export_model(stock("mamba"), tmp_path / "adapter", adapter=True)


def test_a_large_model_is_written_in_shards(stock, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 20_000)
    exported = export_model(stock("gpt2"), tmp_path)  # an empty folder will do
    assert len(list(exported.glob("*.safetensors"))) > 3
    assert_same_bits(load_stock(exported).state_dict(), load_stock(stock("gpt2")).state_dict())


def test_export_destroys_nothing_and_leaves_no_half_folder(stock, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    for target in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="not an empty folder"):
            export_model(stock("llama"), target)

    def full_disk(*_, **__):
        raise SafetensorError("No space left on device")

    monkeypatch.setattr(tensor_files, "save_file", full_disk)
    with pytest.raises(RunError, match="No space left"):
        export_model(stock("llama"), tmp_path / "exported")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]

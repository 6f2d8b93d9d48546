"""QLoRA and published 4-bit folders, against bitsandbytes and peft under transformers."""

from functools import partial

import peft
import pytest
import torch
import transformers

from tests.models.stock.samples import SAMPLES, recipe_for
from tests.support.adapters import saved_by_peft
from tests.support.ranks import run_ranks
from tests.support.recipes import metrics, tiny_recipe
from tests.support.runs import with_layout, world_size
from tests.support.stock import (
    assert_close,
    batch_of,
    disturb,
    edit_tensors,
    examples_for,
    load_stock,
    save_step,
    stock_logits,
    stock_loss,
    stored_tensors,
)
from tests.support.tiny.reference import Reference
from vlm import InputError, chat, export_model, load_recipe, train_model, verify_layout
from vlm.kernels.four_bit import dequantize, four_bit_linear, quantize
from vlm.nn.parameters import materialize
from vlm.recipe.schema import Lora, ModelSection
from vlm.train.job import prepare
from vlm.weights.saving import consolidate, latest_checkpoint
from vlm.weights.source import load_model, open_model, resolve_model

bitsandbytes = pytest.importorskip("bitsandbytes")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
QLORA = ("model.quantize=nf4", "train.lora.rank=2", "train.lr=0.02")
NOT_THE_DECODER = ["lm_head", "model.vision_tower", "model.multi_modal_projector"]


def in_four_bits(folder, skipped=None, kind="nf4", **settings):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, llm_int8_skip_modules=skipped, **settings
    )
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, quantization_config=config, dtype=torch.float32, device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # or some CPUs would round to bf16
    return model


def published(original, folder, **settings):
    (model := in_four_bits(original, **settings)).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(original).save_pretrained(folder)
    model.name_or_path = str(folder)
    return model


def qlora(run, **section):
    """A model whose adapters have moved, and its checkpoint."""
    source, lora = resolve_model(ModelSection(**section)), Lora(rank=2)
    materialize(model := source.new_model(lora))
    source.fill(model)
    start = logits_of(model, source)
    save_step(run, 1, disturb(model, ["vision"]), source, lora)
    return source, model, start


@torch.no_grad()
def logits_of(model, source):
    if isinstance(model, transformers.PreTrainedModel | peft.PeftModel):
        return stock_logits(model, source, examples_for(source))
    return model.logits(batch_of(source, examples_for(source)))


@pytest.mark.parametrize(("shape", "rows"), [((7, 33), 20), ((24, 128), 20), ((24, 128), 2), ((64, 64), 0)])
def test_the_product_and_its_gradient_are_those_of_bitsandbytes(shape, rows):
    matrix, x = torch.randn(shape), torch.randn(rows, shape[1], requires_grad=True)
    codes, state = bitsandbytes.functional.quantize_4bit(matrix, quant_type="nf4")
    wanted = bitsandbytes.functional.get_4bit_type("nf4", "cpu")[torch.cat([codes >> 4, codes & 15], 1).long()]
    wanted = wanted.flatten()[: matrix.numel()] * state.absmax.repeat_interleave(64)[: matrix.numel()]
    packed = quantize(matrix, x.device)
    torch.testing.assert_close(dequantize(packed, list(shape), "nf4", torch.float32), wanted := wanted.view(shape))
    torch.testing.assert_close(y := four_bit_linear(x, packed, list(shape), "nf4"), x @ wanted.T)
    torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], y @ wanted)


def test_a_compiled_product_keeps_nothing_but_the_bytes_for_backward():
    packed, kept = quantize(torch.randn(24, 128), torch.device("cpu")), []
    product = torch.compile(partial(four_bit_linear, shape=[24, 128], kind="nf4"), backend="aot_eager", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.dtype) or each, lambda each: each):
        product(torch.randn(20, 128, requires_grad=True), packed).sum().backward()
    assert kept == [torch.uint8]


def test_qlora_has_the_loss_and_gradients_of_peft_and_exports_into_the_original(stock, tmp_path):
    original = stock("llava")
    source, model, _ = qlora(tmp_path, pretrained=str(original), quantize="nf4")
    adapter = export_model(tmp_path, tmp_path / "adapter", adapter=True)
    theirs = peft.PeftModel.from_pretrained(in_four_bits(original, NOT_THE_DECODER), adapter, is_trainable=True)
    batch = batch_of(source, examples := examples_for(source))
    loss, wanted = model(batch), stock_loss(stock_logits(theirs, source, examples), batch)
    assert_close(loss, wanted)
    (loss + wanted).backward()
    first = theirs.model.model.language_model.layers[0].self_attn.v_proj.lora_A.default.weight
    assert_close(model.language.blocks["0"].mixer.v_proj.lora_a.grad, first.grad)
    assert_close(logits_of(load_model(tmp_path)[0], source), logits_of(theirs, source))

    merged = load_stock(export_model(tmp_path, tmp_path / "merged"))
    unquantized = peft.PeftModel.from_pretrained(load_stock(original), adapter)
    assert_close(logits_of(merged, source), logits_of(unquantized, source))


def test_qlora_on_transformers_modules_trains_and_answers_as_peft_does(tiny, tmp_path):
    reference = Reference(folder := tiny("gemma3"))
    plain, reference.model = reference.loss(SAMPLES), in_four_bits(folder, NOT_THE_DECODER)
    run = train_model(recipe_for(folder, tmp_path, *QLORA)).output
    assert plain != pytest.approx(reference.loss(SAMPLES), rel=1e-4)
    assert metrics(run, "loss")[0, 0] == pytest.approx(reference.loss(SAMPLES), rel=1e-5)
    reference.model = peft.PeftModel.from_pretrained(reference.model, export_model(run, tmp_path / "a", adapter=True))
    images, question, _ = SAMPLES[0]
    assert chat(run, question, images, max_new_tokens=5) == reference.answer(images, question, 5).strip()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llava", {"bnb_4bit_use_double_quant": True}),
        ("qwen2", {"kind": "fp4", "bnb_4bit_quant_storage": "bfloat16", "skipped": ["lm_head", "model.layers.1.mlp"]}),
        ("gpt2", {}),
    ],
)
def test_a_published_folder_is_taken_as_it_is(stock, tmp_path, name, settings):
    theirs = published(stock(name), folder := tmp_path / "published", **settings)
    source, model = open_model(folder), load_model(folder)[0]
    assert any(each.dtype == torch.uint8 for each in model.parameters())
    assert_close(logits_of(model, source), logits_of(theirs, source))
    assert_close(logits_of(load_stock(export_model(folder, tmp_path / "out")), source), logits_of(theirs, source))
    assert_close(qlora(tmp_path / "run", pretrained=str(folder), quantize="nf4")[2], logits_of(theirs, source))


@pytest.mark.parametrize("is_published", [False, True])
def test_training_on_from_an_adapter_keeps_its_update_out_of_the_4_bits(stock, tmp_path, is_published):
    base = published(stock("llama"), tmp_path / "base") if is_published else in_four_bits(stock("llama"))
    theirs = saved_by_peft(base, adapter := tmp_path / "adapter", target_modules="all-linear")
    source, model, start = qlora(run := tmp_path / "run", pretrained=str(adapter), quantize="nf4")
    assert_close(start, logits_of(theirs, source))
    consolidate(latest_checkpoint(run / "checkpoints"), run / "model")
    for name in (run / "checkpoints", run / "model"):
        assert_close(logits_of(load_model(name)[0], source), logits_of(model, source))
    assert_close(qlora(tmp_path / "next", pretrained=str(run), quantize="nf4")[2], logits_of(model, source))
    assert any(each.dtype == torch.uint8 for each in stored_tensors(run / "model").values()) == is_published


@pytest.mark.skipif(torch.__version__ < "2.12", reason="ZeRO 3 with nf4 is refused before torch 2.12")
def test_zero_3_equals_one_process(tmp_path):
    prepare(recipe := with_layout(tiny_recipe(tmp_path, "llama"), "dp=2 zero=3", *QLORA))
    assert (verdict := run_ranks(verify_layout, world_size(recipe), recipe)[0]).passed, verdict


def test_what_does_not_work_is_refused_by_name(stock, tmp_path):
    recipe = tiny_recipe(tmp_path)
    for override, named in {
        "train.lora=null": "needs a frozen decoder",
        "parallel.tp=2": "parallel.tp",
        "parallel.engine=deepspeed": "DeepSpeed",
        "train.precision=fp8": "fp8",
    }.items():
        with pytest.raises(InputError, match=f"model.quantize=nf4 .*{named}"):
            prepare(load_recipe(recipe, [*QLORA, override]))
    published(stock("llava"), folder := tmp_path / "published")
    with pytest.raises(InputError, match=r"The 4-bit .* needs a frozen decoder"):
        prepare(recipe.replace(model=ModelSection(pretrained=str(folder))))
    edit_tensors(folder, lambda tensors: {name: each for name, each in tensors.items() if "absmax" not in name})
    with pytest.raises(InputError, match="in 4 bits, but not all"):
        open_model(folder)

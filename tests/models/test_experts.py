"""Mixtures of experts: their files, adapters, layouts and balancing. test_qwen_vl.py has their images."""

import json
import shutil
from functools import partial

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from tests.models.stock.samples import first_step
from tests.models.test_qwen_vl import QUESTIONS, assert_same_step, native
from tests.support.compare import assert_same_tensors
from tests.support.runs import assert_verified
from tests.support.tiny import save_tiny
from tests.support.tiny.reference import Reference
from vlm import InputError, export_model, load_recipe, train_model
from vlm.recipe.schema import Recipe
from vlm.train import trainer
from vlm.train.job import prepare
from vlm.train.metrics import read_rows
from vlm.weights.source import open_model

pytestmark = pytest.mark.slow
DECODER = {"base": "moe-tiny", "width": 32, "layers": 3, "init_std": 0.2, "experts": {"count": 5, "width": 12}}
DELTA_NET = {"key_heads": 2, "value_heads": 2, "key_dim": 8, "value_dim": 8}
QWEN3_5 = {"family": "qwen3_5_moe_text", "pattern": "qa", "layers": 2, "delta_net": DELTA_NET}


def pretraining(folder, *overrides, **decoder):
    (folder / "text.txt").write_text("To be or not to be, that is the question. Whether 'tis nobler in the mind")
    data = {"train": str(folder / "text.txt"), "max_length": 12}
    train = {"batch_size": 3, "precision": "fp32", "steps": 1, "lr": 1e-12}
    recipe = Recipe(model={"language": DECODER | decoder}, data=data, train=train, output=str(folder / "run"))
    return load_recipe(recipe, overrides)


@pytest.mark.parametrize(
    ("decoder", "settings"),
    [
        ({}, []),
        ({"mlp_width": 20}, ["experts.dense_layers=[1]", "experts.normalize=false"]),
        (QWEN3_5, ["experts.shared_width=10"]),
    ],
)
def test_the_loss_the_balancing_and_the_load_are_those_of_transformers(tmp_path, decoder, settings):
    recipe = pretraining(
        tmp_path, "train.balance_loss=0.5", *(f"model.language.{each}" for each in settings), **decoder
    )
    export = export_model(train_model(recipe).output, tmp_path / "export")
    model, losses, balances, counts = AutoModelForCausalLM.from_pretrained(export), [], [], 0
    for window in prepare(recipe).dataset.step(1):
        output = model(torch.tensor(window.ids)[None], output_router_logits=True)
        losses.append(cross_entropy(output.logits[0], torch.tensor(window.targets)))
        balances += [load_balancing_loss_func((each,), 5, 2) for each in output.router_logits]
        counts += torch.stack([each.topk(2).indices.flatten().bincount(minlength=5) for each in output.router_logits])
    loss, balance = torch.stack(losses).mean(), torch.stack(balances).mean()
    assert_same_step(recipe, model, loss + 0.5 * (balance - balance.detach()))
    (row,) = read_rows(tmp_path / "run" / "metrics.jsonl")
    assert row["balance_loss"] == pytest.approx(balance.item(), rel=1e-5)
    assert row["expert_load"] == pytest.approx(counts.max() / counts.float().mean())
    assert row["idle_experts"] == pytest.approx((counts == 0).float().mean())
    assert open_model(export).config.language.experts == prepare(recipe).source.config.language.experts


def test_balancing_is_on_for_new_routers_alone(tiny, tmp_path):
    for recipe, weight in ((pretraining(tmp_path), 0.01), (native(tiny("qwen3_vl_moe"), tmp_path), 0)):
        said = load_recipe(recipe, [f"train.balance_loss={weight}"])
        torch.testing.assert_close(first_step(recipe)[1], first_step(said)[1], rtol=0, atol=0)
    with pytest.raises(InputError, match="balance_loss needs native experts"):
        first_step(load_recipe(recipe, ["train.balance_loss=0.1", "model.implementation=transformers"]))


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3_vl_moe", "cp=2 zero=3 engine=deepspeed train.balance_loss=0.5"),
        ("qwen3_vl_moe", "tp=2 sequence_parallel=true train.lora.rank=2 train.lr=0.02 train.balance_loss=0.5"),
    ],
)
def test_a_layout_equals_one_process(tiny, tmp_path, family, layout):
    assert_verified(native(tiny(family), tmp_path, "train.token_budget=90"), layout)


def test_compiled_and_recomputed_blocks_give_the_same_gradients(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "compile_blocks", partial(trainer.compile_blocks, backend="aot_eager"))
    recipe = pretraining(tmp_path, layers=1)
    fast = first_step(load_recipe(recipe, ["train.compile=true", "train.recompute=true"]))
    assert_same_tensors(fast[1], first_step(recipe)[1])


def rewritten(base, folder, layout):
    """A copy with its experts in another layout, made from those that transformers loads."""
    tensors = {name: each for name, each in load_file(base / "model.safetensors").items() if ".experts." not in name}
    for name, stack in Reference(base).model.state_dict().items():
        module, _, kind = name.rpartition(".")
        if module.endswith(".experts") and layout == "separate":
            for index, matrix in enumerate(stack):
                parts = (
                    {"down": matrix} if kind == "down_proj" else dict(zip(("gate", "up"), matrix.chunk(2), strict=True))
                )
                tensors |= {f"{module}.{index}.{part}_proj.weight": each.clone() for part, each in parts.items()}
        elif module.endswith(".experts"):
            tensors[name] = (stack.mT if layout == "swapped" else stack).contiguous()
    save_file(tensors, shutil.copytree(base, folder) / "model.safetensors", {"format": "pt"})
    return tensors


@pytest.mark.parametrize("layout", ["stacked", "swapped", "separate"])
@pytest.mark.parametrize(("family", "inner"), [("qwen3_vl_moe", 24), ("qwen3_vl_moe", 16), ("qwen3_5_moe", 24)])
def test_each_layout_on_disk_is_read_and_is_exported_so_that_transformers_reads_it(tmp_path, family, inner, layout):
    """At 16, gates and ups together are square."""
    base = save_tiny(family, tmp_path / "base", text_config={"moe_intermediate_size": inner})
    tensors = rewritten(base, tmp_path / "model", layout)
    export = export_model(tmp_path / "model", tmp_path / "export")
    torch.testing.assert_close(Reference(export).model.state_dict(), Reference(base).model.state_dict(), rtol=0, atol=0)
    if inner == 24 and layout in ("stacked", "swapped" if family == "qwen3_vl_moe" else "separate"):
        torch.testing.assert_close(load_file(export / "model.safetensors"), tensors, rtol=0, atol=0)


def test_a_missing_expert_is_named(tiny, tmp_path):
    tensors = rewritten(tiny("qwen3_5_moe"), tmp_path / "model", "separate")
    del tensors[name := "model.language_model.layers.1.mlp.experts.2.up_proj.weight"]
    save_file(tensors, tmp_path / "model" / "model.safetensors")
    with pytest.raises(InputError, match=f"lacks the tensor {name}"):
        open_model(tmp_path / "model")


@pytest.mark.parametrize(("family", "targets"), [("qwen3_vl_moe", "[up_proj]"), ("qwen3_5_moe", "null")])
def test_adapters_of_experts_are_exported_and_read_again(tiny, tmp_path, family, targets):
    run = train_model(
        native(tiny(family), tmp_path, f"train.lora={{rank: 2, targets: {targets}}}", "train.lr=0.02")
    ).output
    wanted = first_step(native(run, tmp_path))[0]
    merged, base = Reference(export_model(run, tmp_path / "merged")), Reference(tiny(family))
    assert merged.loss(QUESTIONS) == pytest.approx(wanted, rel=1e-5)
    before, after = (each.model.model.language_model.layers[0].mlp for each in (base, merged))
    assert torch.equal(before.gate.weight, after.gate.weight)
    assert not torch.equal(before.experts.gate_up_proj, after.experts.gate_up_proj)
    base.model = PeftModel.from_pretrained(base.model, adapter := export_model(run, tmp_path / "adapter", adapter=True))
    assert base.loss(QUESTIONS) == pytest.approx(wanted, rel=1e-5)
    assert first_step(native(adapter, tmp_path))[0] == pytest.approx(wanted, rel=1e-5)


def test_an_adapter_that_peft_put_on_the_experts_is_applied(tiny, tmp_path):
    reference, targets = Reference(tiny("qwen3_5_moe")), ["experts.down_proj", "experts.gate_up_proj"]
    config = LoraConfig(r=3, target_modules=["q_proj"], target_parameters=targets, init_lora_weights=False)
    reference.model = get_peft_model(reference.model, config)
    reference.model.save_pretrained(adapter := tmp_path / "adapter")
    assert first_step(native(adapter, tmp_path))[0] == pytest.approx(reference.loss(QUESTIONS), rel=1e-5)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(json.dumps(settings | {"target_parameters": targets[:1]}))
    with pytest.raises(InputError, match="too few or too many"):
        open_model(adapter)


@pytest.mark.parametrize(
    ("decoder", "named"),
    [
        ({"experts": None}, "needs experts"),
        ({"experts": {"count": 1}}, "top_k"),
        ({"mup": True}, "mup is not implemented for experts"),
        ({"activation": "gelu"}, "experts are SwiGLUs"),
    ],
)
def test_settings_that_do_not_fit_are_refused(tmp_path, decoder, named):
    with pytest.raises(InputError, match=named):
        prepare(pretraining(tmp_path, **decoder))


@pytest.mark.parametrize("decoder", [{"family": "llama"}, {"experts": {"shared_width": 4}}, QWEN3_5])
def test_experts_that_transformers_lacks_are_not_exported(tmp_path, decoder):
    run = train_model(pretraining(tmp_path, **decoder)).output
    with pytest.raises(InputError, match=r"transformers has no .* experts"):
        export_model(run, tmp_path / "export")

"""nanotron's configs: what they translate to, what is refused, and the training that follows."""

import json
import logging
import math
import re

import pytest
import yaml

import vlm
from vlm.errors import InputError
from vlm.models.language.config import MambaConfig
from vlm.recipe.load import load_recipe
from vlm.recipe.schedule import rate_factor
from vlm.train.job import prepare

CONFIG = """
general: {project: trial, run: small_%date_%jobid, seed: 7}
checkpoints: {checkpoints_path: saved, checkpoint_interval: 4, resume_checkpoint_path: null}
parallelism: {dp: 2, tp: 1, pp: 1, tp_mode: REDUCE_SCATTER, expert_parallel_size: 2}
tokens: {sequence_length: 16, train_steps: 12, micro_batch_size: 2, batch_accumulation_per_replica: 3}
model:
  dtype: float32
  init_method: {std: 0.05}
  model_config:
    is_llama_config: true
    hidden_size: 16
    intermediate_size: 32
    num_hidden_layers: 2
    num_attention_heads: 2
    vocab_size: 300
    initializer_range: 0.02
optimizer:
  zero_stage: 0
  weight_decay: 0.1
  clip_grad: null
  optimizer_factory: {name: adamW, adam_beta1: 0.8, adam_beta2: 0.9, adam_eps: 1e-6}
  learning_rate_scheduler: {learning_rate: 1e-3, lr_warmup_steps: 2, min_decay_lr: 1e-4}
data_stages:
  - {name: first, start_training_step: 1, data: {dataset: null, seed: 3}}
"""
SCHEDULE = "optimizer.learning_rate_scheduler"
DECODER = "model.model_config"


def stage(start, dataset=None, **keys):
    return {"name": "stage", "start_training_step": start, "data": {"dataset": dataset}, **keys}


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads the config above with some of nanotron's keys changed, and then our overrides."""
    monkeypatch.chdir(tmp_path)

    def load(changes=None, *overrides):
        config = yaml.safe_load(CONFIG)
        for path, value in (changes or {}).items():
            *sections, key = path.split(".")
            section = config
            for name in sections:
                section = section.setdefault(name, {})
            section[key] = value
        (path := tmp_path / "configs" / "config.yaml").parent.mkdir(exist_ok=True)
        path.write_text(yaml.safe_dump(config))
        return load_recipe(path, overrides)

    return load


def nanotron_rates(schedule, steps):
    peak, warmup = float(schedule["learning_rate"]), schedule.get("lr_warmup_steps") or 0
    start, length, floor = (schedule.get(key) for key in ("lr_decay_starting_step", "lr_decay_steps", "min_decay_lr"))
    start, length = warmup if start is None else start, steps - warmup if length is None else length
    floor = peak if floor is None else float(floor)
    for done in range(steps):
        if done <= warmup:
            yield peak if schedule.get("lr_warmup_style") == "constant" else peak * done / max(warmup, 1)
        elif done < start:
            yield peak
        elif done < start + length:
            p = (done - start) / length
            shapes = {"linear": 1 - p, "cosine": (1 + math.cos(math.pi * p)) / 2, "1-sqrt": 1 - math.sqrt(p)}
            yield floor + (peak - floor) * shapes[schedule.get("lr_decay_style") or "linear"]
        else:
            yield floor


def metrics(recipe):
    with open(f"{recipe.output}/metrics.jsonl") as file:  # noqa: PTH123
        return [json.loads(line) for line in file]


def test_keys_arrive_with_nanotrons_meaning(load, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vlm"), "propagate", True)
    with caplog.at_level(logging.INFO, "vlm"):
        recipe = load()
    train, data, decoder = recipe.train, recipe.data, recipe.model.language
    assert (train.batch_size, train.seed, train.betas, train.eps, train.clip) == (12, 7, (0.8, 0.9), 1e-6, None)
    assert (train.no_weight_decay, train.precision, train.checkpoint_every) == ([], "fp32", 4)
    assert (data.train, data.seed, data.max_length) == ("random", 3, 16)
    assert not data.reset_at_documents and not data.add_eos
    assert (decoder["init_std"], decoder["norm_eps"], decoder["tied"]) == (0.05, 1e-6, False)
    assert (recipe.parallel.schedule, recipe.parallel.sequence_parallel) == ("afab", True)
    assert load({"parallelism.context_parallel_size": 2}).parallel.cp == 2
    assert recipe.output == str(tmp_path / "saved")
    assert "initializer_range" in caplog.text and "expert_parallel_size" in caplog.text
    assert load({f"{DECODER}._use_doc_masking": True}).data.reset_at_documents
    pinned = {"tokenizer": {"tokenizer_name_or_path": "gpt2", "tokenizer_revision": "607a30d"}}
    assert load(pinned).model.tokenizer == "openai-community/gpt2@607a30d"
    recipe.save(tmp_path / "migrated.yaml")
    assert load_recipe(tmp_path / "migrated.yaml").model_dump() == recipe.model_dump()


def test_a_folder_on_someone_elses_disk_gives_way_to_one_that_can_resume(load, tmp_path):
    assert load({"checkpoints.checkpoints_path": "/no-such-disk/them/run"}).output == str(tmp_path / "runs/small")


@pytest.mark.parametrize("style", ["linear", "cosine", "1-sqrt"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"min_decay_lr": None},
        {"min_decay_lr": 0, "lr_warmup_steps": 0},
        {"lr_warmup_style": "constant", "lr_decay_steps": 4},
        {"lr_decay_starting_step": 6},
        {"lr_decay_starting_step": 1, "lr_decay_steps": 5},
        {"lr_decay_starting_step": 6, "lr_decay_steps": 0},
        {"lr_warmup_steps": 20},
    ],
)
def test_the_rate_is_nanotrons_at_every_step(keys, style, load):
    schedule = {"learning_rate": "1e-3", "lr_warmup_steps": 2, "min_decay_lr": 1e-4, "lr_decay_style": style} | keys
    train = load({SCHEDULE: schedule}).train
    rates = [train.lr * rate_factor(train, step, 12) for step in range(1, 13)]
    assert rates == pytest.approx(list(nanotron_rates(schedule, 12)), rel=1e-12)


def test_stages_and_their_data_sets(load, tmp_path):
    (tmp_path / "here.txt").touch()
    mapping = {"hf_dataset_or_datasets": {"owner/a": 0.25, "here.txt": 1, "owner/b": 0}, "text_column_name": "body"}
    data = load({"data_stages": [stage(9, mapping, sequence_length=32), stage(1, mapping), stage(5)]}).data
    sources = [(source.path, source.fraction, source.weight, source.text_column) for source in data.train]
    assert sources == [(str(tmp_path / "here.txt"), 1, 1, None), ("owner/a", 0.25, 1, None)]
    assert data.concatenate and data.text_column == "body"
    assert [(each.start, each.train, each.max_length) for each in data.stages] == [(5, "random", None), (9, None, 32)]


def test_the_text_column_holds_for_data_that_overrides_name(load):
    body, title = ({"hf_dataset_or_datasets": "owner/a", "text_column_name": name} for name in ("body", "title"))
    stages = [stage(1, body), stage(3, title), stage(5, {"hf_dataset_or_datasets": "owner/b"})]
    data = load({"data_stages": stages}, "data.train=other.jsonl").data
    assert (data.text_column, [each.train[0].text_column for each in data.stages]) == ("body", ["title", "text"])
    assert load({"data_stages": [stage(1), stage(3, title)]}).data.text_column == "title"


def test_keys_of_the_translation_are_not_reported_as_ignored(load, tmp_path, warnings):
    (tmp_path / "text.txt").write_text("Now is the winter of our discontent. " * 20)
    changes = {"data_stages": [stage(1, {"hf_dataset_or_datasets": "text.txt"})], "tokens.val_check_interval": 2}
    load(changes).save("migrated.yaml")
    for recipe in (load(changes), load_recipe("migrated.yaml")):
        prepare(recipe)
    assert not warnings


def test_every_checkpoint_is_kept_whatever_is_overridden(load):
    assert load({}, "train.steps=100000", "train.checkpoint_every=1").train.keep_checkpoints >= 100_000


def test_experts_are_nanotrons_with_no_normalizing_and_no_balancing(load):
    moe = {"num_experts": 4, "top_k": 1, "moe_intermediate_size": 16, "layers": [1], "enable_shared_expert": True}
    changes = {"is_qwen2_config": True, "num_hidden_layers": 3, "moe_config": moe}
    recipe = load({f"{DECODER}.{key}": value for key, value in changes.items()})
    decoder = prepare(recipe).source.config.language
    assert (decoder.sparse_blocks, recipe.train.balance_loss) == ([1], 0)
    wanted = {"count": 4, "top_k": 1, "width": 16, "shared_width": 5632, "normalize": False, "dense_layers": (0, 2)}
    assert dict(decoder.experts) == wanted


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{DECODER}.moe_config": {"num_experts": 8}}, "moe_config: a mixture of experts"),
        ({"doremi": {"domain_names": ["a"]}}, "DoReMi"),
        ({"s3_upload": {"upload_s3_path": "s3://a"}}, "S3"),
        ({"data_stages": [stage(1, {"dataset_folder": "a", "vocab_size": 9})]}, "Nanoset"),
        ({"checkpoints.resume_checkpoint_path": "earlier/10"}, "nanotron's own checkpoints"),
        ({"model.init_method": {"path": "earlier/10"}}, "nanotron's own checkpoints"),
        ({"model.init_method": {"use_mup": True}}, "use_mup"),
        ({"model.dtype": "float16"}, "float16"),
        ({f"{DECODER}.hidden_act": "gelu"}, "hidden_act"),
        ({f"{DECODER}.rope_scaling": {"type": "yarn", "factor": 2}}, "yarn"),
        ({DECODER: {"is_starcoder2_config": True, "n_inner": 1}}, "starcoder2"),
        ({"optimizer.optimizer_factory": {"name": "sgd"}}, "sgd"),
        ({f"{SCHEDULE}.lr_warmup_step": 5}, "lr_warmup_step: unknown key. Did you mean lr_warmup_steps"),
        ({f"{SCHEDULE}.learning_rate": "fast"}, "learning_rate cannot be 'fast'"),
        ({"optimizer.weight_decay_exclude_named_params": ["*norm"]}, "weight_decay_exclude_named_params"),
        ({"tokens.train_steps": None}, "tokens.train_steps is missing"),
        ({"data_stages": [stage(2)]}, "start_training_step 1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(changes, named, load):
    with pytest.raises(InputError, match=named):
        load(changes)


@pytest.mark.parametrize(
    ("decoder", "patterns", "spared"),
    [
        ({}, [], "^$"),
        ({}, ["token_embedding"], "^$"),  # nanotron matches from the start of a name
        ({}, [".*token_embedding.*"], "embedding"),
        ({"tie_word_embeddings": True}, [".*lm_head"], "embedding"),
        ({}, [".*norm", r"model\.decoder\.1\..*qkv_proj"], r"norm|1\.mixer\.[qkv]_proj"),
        ({"attention_bias": True, "mlp_bias": True}, [".*"], "."),
        ({"is_mamba_config": True}, [], "A_log|D$|dt_bias"),
        ({"is_mamba_config": True, "ssm_cfg": {"bias": True}, "rms_norm": False}, [".*"], "."),
    ],
)
def test_weight_decay_spares_what_nanotrons_names_match(decoder, patterns, spared, load):
    from vlm.models.model import Model
    from vlm.nn.parameters import declared
    from vlm.train.optimizer import rate_and_decay
    from vlm.weights.source import resolve_model

    changes = {f"{DECODER}.{key}": value for key, value in decoder.items()}
    if "is_mamba_config" in decoder:
        small = {"d_model": 16, "num_hidden_layers": 2, "vocab_size": 300}
        changes = {DECODER: decoder | small, "model.init_method": {}}
    recipe = load(changes | {"optimizer.weight_decay_exclude_named_params": patterns})
    for name, each in declared(Model(resolve_model(recipe.model).config)).items():
        assert rate_and_decay(name, each.spec, recipe.train)[1] == (0 if re.search(spared, name) else 0.1), name


def test_mambas_options_are_all_spelled_out_and_typed(load):
    def mixer(init=None, **ssm):
        recipe = load({DECODER: {"is_mamba_config": True, "ssm_cfg": ssm}, "model.init_method": init or {}})
        return recipe.model_dump()["model"]["language"]["mamba"]

    defaults = MambaConfig().model_dump()
    assert list(mixer().items()) == list(defaults.items())
    assert mixer({"n_residuals_per_layer": 2}, dt_min="1e-2") == defaults | {"n_residuals_per_layer": 2, "dt_min": 0.01}
    for key in list(defaults)[:-2]:
        with pytest.raises(InputError, match=rf"ssm_cfg\.{key} cannot be 'many'"):
            mixer(**{key: "many"})


def test_a_config_trains_unchanged_and_a_second_launch_resumes(load, tmp_path):
    (tmp_path / "text.txt").write_text("Now is the winter of our discontent. " * 20)
    stages = [stage(1, {"hf_dataset_or_datasets": "text.txt"}), stage(7, sequence_length=8)]
    changes = {"parallelism.dp": 1, "data_stages": stages, f"{SCHEDULE}.lr_decay_style": "1-sqrt"}
    vlm.train_model(load(changes))
    rows = metrics(load(changes))
    schedule = {"learning_rate": 1e-3, "lr_warmup_steps": 2, "min_decay_lr": 1e-4, "lr_decay_style": "1-sqrt"}
    assert [row["lr"] for row in rows] == pytest.approx(list(nanotron_rates(schedule, 12)))
    assert [row["targets"] for row in rows] == [6 * 16] * 6 + [6 * 8] * 6
    vlm.train_model(load(changes))
    assert metrics(load(changes)) == rows


@pytest.mark.parametrize(
    "name", ["config_mamba", "config_tiny_llama", "config_tiny_llama_v0.4", "debug_config_tiny_llama"]
)
def test_published_configs_train_when_shrunk_by_overrides(name, shared_data, tmp_path):
    path = shared_data / "nanotron" / f"{name}.yaml"
    (text := tmp_path / "text.txt").write_text("Now is the winter of our discontent. " * 20)
    model = ["layers=1", "width=32", "vocab_size=260", *([] if "mamba" in name else ["mlp_width=32"])]
    overrides = [f"model.language.{each}" for each in model] + [f"parallel.{axis}=1" for axis in ("dp", "tp", "pp")]
    overrides += ["model.tokenizer=bytes", f"data.train={text}", "data.max_length=8", "train.steps=17"]
    recipe = load_recipe(path, [*overrides, f"output={tmp_path / 'run'}"])
    vlm.train_model(recipe)
    schedule = yaml.safe_load(path.read_text())["optimizer"]["learning_rate_scheduler"]
    assert [row["lr"] for row in metrics(recipe)] == pytest.approx(list(nanotron_rates(schedule, 17)))
    assert all(math.isfinite(row["loss"]) for row in metrics(recipe))


@pytest.mark.parametrize(
    ("name", "named"),
    [("config_qwen_with_moe", "Nanoset"), ("mup_350m_llama_config", "use_mup")],
)
def test_published_configs_with_other_features_are_refused(name, named, shared_data):
    with pytest.raises(InputError, match=named):
        load_recipe(shared_data / "nanotron" / f"{name}.yaml")

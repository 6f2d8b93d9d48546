"""The loop on one process: its arithmetic against transformers and torch.optim, and its run folder."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.recipes import metrics, shallow_recipe, tiny_recipe, write_conversations
from vlm import InputError, RunError, chat, check_data, export_model, load_recipe, train_model
from vlm.data.processor import load_tokenizer
from vlm.parallel.stage import balanced_stages
from vlm.recipe.schedule import rate_factor
from vlm.recipe.schema import TrainSection
from vlm.train.job import prepare
from vlm.weights.checkpoint import Checkpoint
from vlm.weights.source import load_model, resolve_model


def summed_loss(model, examples):
    return sum(
        F.cross_entropy(
            model(torch.tensor(each.ids)[None].long()).logits[0], torch.tensor(each.targets).long(), reduction="sum"
        )
        for each in examples
    )


@pytest.mark.plots
def test_training_equals_a_plain_loop_on_transformers(tmp_path):
    """Samples differ in their number of targets and fall into several micro-batches, so a mean of means would show."""
    data = write_conversations(tmp_path, [0] * 12)
    recipe = load_recipe(tiny_recipe(tmp_path, "llama"), [f"data.train={data}", "data.max_length=200"])
    train_model(recipe, ["train.lr=0", "train.steps=1", f"output={tmp_path / 'start'}"])
    export_model(tmp_path / "start", tmp_path / "base")
    recipe = load_recipe(recipe, [f"model.language={tmp_path / 'base'}", "train.steps=4", f"data.valid={data}"])
    result = train_model(recipe)

    model, dataset = AutoModelForCausalLM.from_pretrained(tmp_path / "base"), prepare(recipe).dataset
    groups = [[each for each in model.parameters() if (each.dim() > 1) == decays] for decays in (True, False)]
    optimizer = torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], 1e-3, (0.9, 0.95), weight_decay=0.1
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    expected = []
    for step in range(1, 5):
        examples = dataset.step(step)
        targets = sum((each.targets >= 0).sum() for each in examples)
        loss = summed_loss(model, examples) / targets
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        expected.append([step, loss.item(), norm.item(), schedule.get_last_lr()[0], sum(map(len, examples)), targets])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    found = metrics(result.output, "step", "loss", "grad_norm", "lr", "tokens", "targets")
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    validation = list(dataset.validation)
    valid_loss = summed_loss(model, validation) / sum((each.targets >= 0).sum() for each in validation)
    assert result.valid_loss == pytest.approx(valid_loss.item(), rel=1e-4)
    trained = load_file(export_model(result.output, tmp_path / "trained") / "model.safetensors")
    assert_same_tensors(trained, {name: each.detach() for name, each in model.named_parameters()})
    assert {"recipe.yaml", "loss.png", "checkpoints", "model"} <= {path.name for path in result.output.iterdir()}


def test_bf16_keeps_updates_that_are_smaller_than_its_rounding(tmp_path):
    recipe = load_recipe(tiny_recipe(tmp_path), ["train.lr=1e-5", "train.decay=constant"])
    gains = {}
    for precision in ("fp32", "bf16"):
        run = train_model(recipe, [f"train.precision={precision}", f"output={tmp_path / precision}"]).output
        gains[precision] = load_model(run)[0].language.norm.weight - 1  # bf16's next value after 1 is 1.008
    assert F.cosine_similarity(gains["bf16"], gains["fp32"], dim=0) > 0.95
    np.testing.assert_allclose(metrics(tmp_path / "bf16", "loss"), metrics(tmp_path / "fp32", "loss"), rtol=5e-3)


def test_validation_leaves_sharded_training_as_it_was(tmp_path):
    recipe = load_recipe(shallow_recipe(tmp_path), ["train.freeze=[]", f"data.valid={tmp_path / 'train.json'}"])
    alone = train_model(recipe).output
    layout = ["parallel={dp: 2, pp: 2, zero: 1}", f"output={tmp_path / 'sharded'}"]
    sharded = run_ranks(train_model, 4, recipe, layout)[0].output
    keys = ("loss", "grad_norm", "valid_loss")
    np.testing.assert_allclose(metrics(sharded, *keys), metrics(alone, *keys), rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "moving"),
    [
        ([], {"projector", "language"}),
        (["train.freeze=[]", "train.lr=0", "train.vision_lr=1e-3"], {"vision"}),
        (["train.lora.targets=[q_proj]"], {"projector", "q_proj"}),
        (["train.lora.targets=[q_proj]", "train.freeze=[]"], {"vision", "projector", "q_proj"}),
    ],
)
def test_only_the_parts_that_train_move(tmp_path, caplog, settings, moving):
    recipe = load_recipe(tiny_recipe(tmp_path), settings)
    rates = ["train.lr=0", "train.vision_lr=0", "train.steps=1", f"output={tmp_path / 'start'}"]
    start = load_model(train_model(recipe, rates).output)[0].state_dict()
    with caplog.at_level("INFO", "vlm"):
        end = load_model(train_model(recipe).output)[0].state_dict()
    moved = [name for name in start if not torch.equal(start[name], end[name])]
    parts = ("vision", "projector", "q_proj", "language") if recipe.train.lora else ("vision", "projector", "language")
    assert {next(part for part in parts if part in name) for name in moved} == moving
    assert ("vision: 80,448, of which 0 train" in caplog.text) == ("vision" not in moving)


def test_a_new_projector_starts_at_the_size_of_the_text_embeddings(tmp_path):
    recipe = load_recipe(tiny_recipe(tmp_path), ["train.lr=0", "train.steps=1"])
    model, processor = load_model(train_model(recipe).output)
    features = model.vision(torch.cat([processor.pixels(slot) for slot in _sources(recipe)]))
    standardised = ((features - model.projector.mean) / model.projector.std).flatten(0, 1)
    torch.testing.assert_close(standardised.mean(0), torch.zeros(64), atol=1e-4, rtol=0)
    torch.testing.assert_close(standardised.std(0, correction=0), torch.ones(64), atol=1e-4, rtol=0)
    size = model.projector(features).square().mean().sqrt()
    assert size == pytest.approx(resolve_model(recipe.model).config.language.init_std, rel=0.05)


def _sources(recipe):
    examples = [each for step in (1, 2) for each in prepare(recipe).dataset.step(step)]
    return {slot.source for each in examples for slot in each.images}


@pytest.mark.plots
def test_a_loss_that_is_not_finite_never_reaches_a_checkpoint(tmp_path):
    settings = ["train.lr=1e30", "train.steps=6", "train.checkpoint_every=1", "train.keep_checkpoints=9"]
    with pytest.raises(RunError, match="not finite"):
        train_model(tiny_recipe(tmp_path, "llama"), settings)
    assert np.isfinite(metrics(tmp_path / "run", "loss")).all()
    assert not (tmp_path / "run" / "model").exists()
    for file in (tmp_path / "run").glob("checkpoints/*/*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in load_file(file).values())


def test_a_run_is_only_carried_on_by_its_own_recipe_and_data(tmp_path):
    recipe, rows = tiny_recipe(tmp_path), tmp_path / "run" / "metrics.jsonl"
    train_model(recipe)
    written = rows.read_text()
    assert train_model(tmp_path / "run" / "recipe.yaml", ["train.checkpoint_every=7"]).finished
    with pytest.raises(InputError, match=r"train\.lr was 0\.001 and is now 0\.002"):
        train_model(recipe, ["train.lr=2e-3"])
    with pytest.raises(InputError, match=r"model\.language\.layers"):
        train_model(recipe, ["model.language.layers=2", "train.allow_changes=true"])
    with pytest.raises(InputError, match="past the new end"):
        train_model(recipe, ["train.steps=2", "train.allow_changes=true"])
    write_conversations(tmp_path, [1] * 9)
    with pytest.raises(InputError, match="content of the data"):
        train_model(recipe)
    with pytest.raises(InputError, match=r"train\.steps was 3.*content of the data"):
        train_model(recipe, ["train.steps=5"])
    assert rows.read_text() == written

    assert train_model(recipe, ["train.steps=5", "train.allow_changes=true"]).step == 5
    assert rows.read_text().startswith(written)


def test_a_run_carries_on_after_a_move_but_not_with_a_copy_of_its_data(tmp_path):
    laptop, cluster = tmp_path / "laptop", tmp_path / "cluster"
    base = export_model(train_model(tiny_recipe(laptop)).output, laptop / "base")
    data = {"train": [{"path": "train.json", "images": "."}]}
    recipe = {"model": {"pretrained": base.name}, "data": data, "train": {"steps": 2}, "output": "second"}
    (laptop / "recipe.yaml").write_text(json.dumps(recipe))
    train_model(laptop / "recipe.yaml")
    shutil.copytree(tmp_path / "laptop", cluster / "laptop")
    with pytest.raises(InputError, match=r"data\.train\.0\.images was"):
        train_model(cluster / "laptop" / "recipe.yaml")
    shutil.rmtree(laptop)
    assert train_model(cluster / "laptop" / "recipe.yaml").finished

    config = cluster / "laptop" / "base" / "config.json"
    config.write_text(config.read_text().replace('"rope_theta": 10000', '"rope_theta": 20000'))
    with pytest.raises(InputError, match="no longer has the settings"):
        train_model(cluster / "laptop" / "recipe.yaml", ["train.steps=3", "train.allow_changes=true"])


def test_a_pipeline_carries_on_with_data_that_grew_a_longer_row(tmp_path):
    recipe, data = load_recipe(tiny_recipe(tmp_path), ["parallel.pp=2", "train.steps=1"]), tmp_path / "train.json"
    prepare(recipe)
    run_ranks(train_model, 2, recipe)
    rows = json.loads(data.read_text())[:3]
    rows[0]["conversations"][1]["value"] = "long " * 60
    data.write_text(json.dumps(rows))
    assert run_ranks(train_model, 2, recipe, ["train.steps=2", "train.allow_changes=true"])[0].step == 2


def test_an_edit_of_the_runs_own_recipe_is_noticed(tmp_path):
    resolved = train_model(tiny_recipe(tmp_path, "llama")).output / "recipe.yaml"
    load_recipe(resolved, ["train.steps=4"]).save(resolved)
    with pytest.raises(InputError, match=r"train\.steps was 3 and is now 4"):
        train_model(resolved)
    assert train_model(resolved, ["train.allow_changes=true"]).step == 4
    assert load_recipe(resolved.with_name("recipe.1.yaml")).train.steps == 3


def test_a_change_that_would_train_nothing_leaves_the_record_alone(tmp_path):
    recipe = tiny_recipe(tmp_path, "llama")
    run = train_model(recipe).output
    with pytest.raises(InputError, match="has finished, so nothing would train"):
        train_model(recipe, ["train.lr=0.5", "train.allow_changes=true"])
    assert load_recipe(run / "recipe.yaml").train.lr == 1e-3
    with pytest.raises(InputError, match="up to 9 samples are trained on again"):
        train_model(recipe, ["train.steps=5", "train.batch_size=4"])


@pytest.mark.plots
def test_a_run_resumes_past_the_zeros_that_a_power_cut_leaves(tmp_path):
    recipe = tiny_recipe(tmp_path, "llama")
    with (train_model(recipe).output / "metrics.jsonl").open("ab") as file:
        file.write(b"\0" * 99 + b"\n\n")
    run = train_model(recipe, ["train.steps=4", "train.allow_changes=true"]).output
    assert metrics(run, "step").flatten().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/*/processor"])
def test_a_finished_model_outlives_its_checkpoints(tmp_path, pattern):
    recipe = tiny_recipe(tmp_path, "llama")
    shutil.rmtree(next(train_model(recipe).output.glob(pattern)))
    with pytest.raises(InputError, match="no checkpoint to carry on from"):
        train_model(recipe, ["train.steps=4", "train.allow_changes=true"])
    assert train_model(recipe).step == 3


def test_data_in_the_output_folder_is_not_taken_for_a_runs_record(tmp_path):
    data = write_conversations(tmp_path, name="data.json")
    rows = data.read_text()
    with pytest.raises(InputError, match=r"has its own data\.json"):
        train_model(tiny_recipe(tmp_path), [f"data.train={data}", f"output={tmp_path}"])
    assert data.read_text() == rows


@pytest.mark.parametrize("name", ["recipe.yaml", "config.json"])
def test_a_folder_with_users_own_files_is_not_taken_over(tmp_path, name):
    recipe = load_recipe(tiny_recipe(tmp_path), [f"output={tmp_path}"])
    (tmp_path / name).write_text("# mine")
    with pytest.raises(InputError, match="is not a run"):
        train_model(recipe)
    assert (tmp_path / name).read_text() == "# mine"


def test_an_image_that_fails_in_mid_run_stops_all_ranks_with_a_checkpoint(tmp_path):
    recipe = load_recipe(tiny_recipe(tmp_path), ["train.batch_size=2", "train.steps=6", "data.questions_per_image=1"])
    dataset, first_step = prepare(recipe).dataset, {}
    for step in range(6, 0, -1):
        first_step |= {slot.source.content: step for each in dataset.step(step) for slot in each.images}
    image = max(first_step, key=first_step.get)
    whole = image.read_bytes()
    image.write_bytes(whole[: len(whole) * 2 // 3])

    def refusal():
        with pytest.raises(InputError, match=rf"train\.json, row \d+: .*{image.name}"):
            train_model(recipe)

    run_ranks(refusal, 2)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == [f"step-{first_step[image] - 1:06d}"]
    image.write_bytes(whole)
    assert train_model(recipe).finished
    assert metrics(tmp_path / "run", "step").flatten().tolist() == [1, 2, 3, 4, 5, 6]


def test_skipped_rows_are_listed_in_the_run(tmp_path):
    recipe = tiny_recipe(tmp_path)
    (tmp_path / "3.png").unlink()
    train_model(recipe, ["data.on_error=skip"])
    rows = json.loads((tmp_path / "train.json").read_text())
    listed = [json.loads(line)["row"] for line in (tmp_path / "run" / "skipped.jsonl").read_text().splitlines()]
    assert listed == [number for number, row in enumerate(rows, 1) if "3.png" in row["image"]]


def test_a_bad_validation_image_is_found_before_the_first_step(tmp_path):
    valid = write_conversations(tmp_path / "valid")
    (tmp_path / "valid" / "3.png").write_bytes((tmp_path / "valid" / "3.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"valid/3\.png"):
        prepare(load_recipe(tiny_recipe(tmp_path), [f"data.valid={valid}"]))


def test_the_best_scoring_checkpoint_is_kept_although_its_scoring_was_interrupted(tmp_path, monkeypatch):
    scores = iter([10.0, None, 30.0, 20.0])

    def score(*_):
        if (value := next(scores)) is None:
            raise KeyboardInterrupt
        return value

    monkeypatch.setattr("vlm.evaluate.Scorer.__call__", score)
    recipe = load_recipe(tiny_recipe(tmp_path), [f"eval.questions={tmp_path / 'train.json'}", "eval.every=1"])
    with pytest.raises(KeyboardInterrupt):
        train_model(recipe)
    run = train_model(recipe).output
    best, second = (load_model(folder)[0].state_dict() for folder in (run / "best", run / "checkpoints/step-000002"))
    assert_same_tensors(best, second, rtol=0)
    assert [json.loads(line)["score"] for line in (run / "scores.jsonl").read_text().splitlines()] == [10, 30, 20]


@pytest.mark.parametrize(("rescored", "best"), [(40.0, 2), (60.0, 1)])
def test_the_best_model_is_scored_again_when_the_questions_change(tmp_path, monkeypatch, rescored, best):
    scores = iter([100.0, rescored, 50.0])
    monkeypatch.setattr("vlm.evaluate.Scorer.__call__", lambda *_: next(scores))
    recipe = load_recipe(tiny_recipe(tmp_path), [f"eval.questions={tmp_path / 'train.json'}", "eval.every=1"])
    train_model(recipe, ["eval.limit=1", "train.steps=1"])
    run = train_model(recipe, ["train.steps=2", "train.allow_changes=true"]).output
    assert Checkpoint.open(run / "best").step == best


def test_questions_with_images_are_refused_for_a_text_model_before_it_trains(tmp_path):
    recipe = load_recipe(tiny_recipe(tmp_path, "llama"), [f"eval.questions={write_conversations(tmp_path)}"])
    with pytest.raises(InputError, match="reads only text"):
        train_model(recipe)
    assert not (tmp_path / "run").exists()
    assert "reads only text" in check_data(recipe).errors[0]
    assert "Did you mean q_proj?" in check_data(recipe, ["train.lora.targets=[q_prj]"]).errors[0]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parallel.tp=7", "more than the decoder's 6 heads"),
        ("parallel.pp=5", "more than the decoder's 4 layers"),
        ("train.freeze=[vision, projector]", "new and random"),
        ("train.lora.targets=[q_prj]", "Did you mean q_proj?"),
        ("train.optimizer_state=bf16", "needs train.precision"),
        ("model.language.sliding_window=16", "Set data.max_length=16"),
        ("model.language.mlp_width=-3", "mlp_width cannot be -3"),
        ("model.vision.patch_size=512", "must not be above image_size"),
        ("data.train=missing.json", "missing.json"),
        ("eval.questions=missing.json", "missing.json"),
    ],
)
def test_an_impossible_job_is_refused_before_it_leaves_a_trace(tmp_path, override, message):
    with pytest.raises(InputError) as refusal:
        train_model(tiny_recipe(tmp_path), [override])
    assert message in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_any_share_of_an_epoch_is_at_least_one_step():
    assert TrainSection(epochs=1e-9).total_steps(5) == 1


def test_a_decay_exemption_that_matches_nothing_is_reported(tmp_path, caplog):
    prepare(load_recipe(tiny_recipe(tmp_path, "llama"), ["train.no_weight_decay=[norm, layernorm]"]))
    assert "'layernorm' matches no parameter" in caplog.text
    assert "'norm'" not in caplog.text


def test_the_default_schedule_warms_up_without_wasting_a_step():
    factors = [rate_factor(TrainSection(warmup_steps=3, min_lr=1e-5), step, 9) for step in range(1, 10)]
    assert factors[:4] == [0.25, 0.5, 0.75, 1]
    assert factors[6] == pytest.approx(0.55)


@pytest.mark.parametrize(
    ("first", "last", "sizes"), [(0, 0, [4, 4, 4]), (3, 0, [2, 5, 5]), (1, 5, [5, 6, 1]), (99, 99, [1, 10, 1])]
)
def test_stages_even_out_the_tower_and_the_head(first, last, sizes):
    assert [len(stage.blocks) for stage in balanced_stages([1] * 12, first, last, 3)] == sizes


def test_a_token_without_an_embedding_is_refused(tmp_path):
    """The table is padded, so such a token would otherwise train a row that is never saved."""
    rows = [{"question": "Why?", "answer": "So."}, {"question": "Why?", "answer": "So \U0001f642"}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    tokenizer = load_tokenizer("bytes")
    size = len(tokenizer)
    tokenizer.add_tokens(["\U0001f642"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    settings = [f"model.tokenizer={tmp_path / 'tokenizer'}", f"model.language.vocab_size={size}", "train.steps=1"]
    recipe = load_recipe(tiny_recipe(tmp_path, "llama"), [*settings, f"data.train={tmp_path / 'rows.json'}"])
    fault = f"token id {size} .* vocabulary of {size}"
    with pytest.raises(InputError, match=f"rows.json, row 2: {fault}"):
        train_model(recipe)
    assert not check_data(recipe).ok

    (tmp_path / "rows.json").write_text(json.dumps(rows[:1]))
    with pytest.raises(InputError, match=fault):
        chat(train_model(recipe).output, "\U0001f642")

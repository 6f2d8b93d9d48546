"""Each objective on other layouts and modules, across a stop, and what it refuses."""

import json
import shutil

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, logsigmoid
from torch.nn.utils import get_total_norm
from transformers import AutoModelForCausalLM

from tests.objectives.support import PAIRS, recipe_for, started, write_rows
from tests.support.ranks import run_ranks
from tests.support.runs import with_layout, world_size
from tests.support.tiny import save_long_rope, save_tiny
from tests.train.test_fp16 import overflowing
from vlm import InputError, check_data, load_recipe, train_model, verify_layout
from vlm.batch import Example
from vlm.models.model import Model
from vlm.models.vision.vit import Tower
from vlm.objectives.grpo import advantages_of
from vlm.objectives.rewards import Rewards
from vlm.objectives.rollouts import Rollout, _reward
from vlm.recipe.changes import compare_recipes
from vlm.tools.report import write_report
from vlm.train.job import prepare
from vlm.weights.history import History

pytestmark = pytest.mark.slow
LORA = "train.lora.rank=2"


def figures(run):
    rows = History(run).metrics
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


@pytest.mark.parametrize(
    ("objective", "layout"),
    [
        ("dpo", "tp=2 pp=2 sequence_parallel=true"),
        ("orpo", "dp=2 zero=3 train.token_budget=1"),
        ("simpo", "dp=2 zero=2 engine=deepspeed"),
        ("grpo", "dp=2 zero=3"),
    ],
)
def test_a_layout_has_the_gradients_of_one_process(tmp_path, objective, layout):
    recipe = with_layout(recipe_for(tmp_path, objective), layout)
    assert run_ranks(lambda: verify_layout(recipe, steps=2), world_size(recipe))[0].passed


@pytest.mark.parametrize(
    ("objective", "layout", "settings"),
    [
        ("dpo", "pp=2", []),
        ("grpo", "dp=2 zero=3", [LORA, "train.grpo.beta=0.1"]),
        ("grpo", "dp=2 zero=3 engine=deepspeed", []),
    ],
)
def test_a_layout_has_the_run_of_one_process(tmp_path, objective, layout, settings):
    alone = recipe_for(tmp_path, objective, "data.valid_fraction=0.25", "train.shown_samples=0", *settings)
    split = load_recipe(with_layout(alone, layout), [f"output={tmp_path}/split"])
    run_ranks(lambda: train_model(split), 2)
    for row, wanted in zip(figures(tmp_path / "split"), figures(train_model(alone).output), strict=True):
        assert row == pytest.approx(wanted, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(("objective", "settings"), [("dpo", []), ("grpo", [LORA, "train.grpo.beta=0.1"])])
def test_a_run_resumes_exactly_and_keeps_the_reference_of_step_0(tmp_path, objective, settings):
    recipe = recipe_for(tmp_path, objective, "data.valid_fraction=0.25", "train.steps=4", *settings)
    whole = train_model(recipe, [f"output={tmp_path}/whole"]).output
    for stop in (1, 2):
        assert not train_model(recipe, callbacks=lambda row, stop=stop: row["step"] == stop).finished
        if stop == 2:
            (tmp_path / "run/reference.safetensors").unlink(missing_ok=objective == "grpo")
    assert figures(train_model(recipe).output) == figures(whole)
    assert History(tmp_path / "run").rollouts == History(whole).rollouts
    page = write_report([whole]).read_text()
    assert ("Reward " in page and "reward/rewards.py:odd" in page) if objective == "grpo" else "valid_accuracy" in page


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_transformers_modules_train_as_ours_do(tmp_path, objective):
    save_tiny("qwen3_vl", tmp_path / "model")
    runs = []
    for settings in (["model.implementation=native"], [], ["train.pack=false"]):
        model = {"pretrained": str(tmp_path / "model"), "implementation": "transformers"}
        recipe = recipe_for(
            tmp_path, objective, *settings, "train.steps=2", f"output={tmp_path}/{len(runs)}", model=model
        )
        runs.append(figures(train_model(recipe).output))
    for native, *others in zip(*runs, strict=True):
        assert others == [pytest.approx(native, rel=1e-3, abs=1e-4)] * 2


def test_a_model_that_takes_one_sample_at_a_time_learns_from_pairs(tmp_path):
    """With LongRoPE, a long answer beside a short one would change the short one's frequencies."""
    folder = save_long_rope(tmp_path / "model", short=60)
    recipe = recipe_for(tmp_path, "simpo", "train.batch_size=1", model={"pretrained": str(folder)}, images=False)
    (rows := tmp_path / "pair.json").write_text(json.dumps([{"question": "a", "chosen": "b", "rejected": "so " * 60}]))
    recipe, theirs = load_recipe(recipe, [f"data.train={rows}"]), AutoModelForCausalLM.from_pretrained(folder)

    def mean_loss(example):
        return cross_entropy(theirs(torch.tensor(example.ids)[None]).logits[0], torch.tensor(example.targets))

    with started(recipe) as trainer:
        (pair,), simpo = trainer.job.dataset.step(1), recipe.train.simpo
        loss, norm = trainer.train(1, trainer.objective.step(1)).tolist()
    assert len(pair) < 60 < len(pair.rejected)
    (wanted := -logsigmoid(simpo.beta * (mean_loss(pair.rejected) - mean_loss(pair)) - simpo.gamma)).backward()
    assert loss == pytest.approx(wanted.item(), rel=1e-4)
    assert norm == pytest.approx(float(get_total_norm([each.grad for each in theirs.parameters()])), rel=1e-4)

    idle_rank = load_recipe(recipe, ["parallel.dp=2", "parallel.zero=3"])
    assert run_ranks(lambda: verify_layout(idle_rank, steps=2), 2)[0].passed


@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_a_base_in_4_bits_learns(tmp_path, objective):
    save_tiny("llava", tmp_path / "model")
    model = {"pretrained": str(tmp_path / "model"), "quantize": "nf4"}
    first, *_, last = figures(train_model(recipe_for(tmp_path, objective, LORA, model=model)).output)
    assert first["grad_norm"] > 0
    if objective == "dpo":
        assert first["loss"] == pytest.approx(np.log(2)) and last["loss"] < first["loss"] and last["accuracy"] == 1


def test_each_image_passes_the_tower_once_and_each_prompt_the_decoder(tmp_path, monkeypatch):
    with started(recipe_for(tmp_path, "grpo")) as trainer:
        seen, forward = [], Tower.__call__
        monkeypatch.setattr(
            Tower, "__call__", lambda self, pixels, *more: seen.append(len(pixels)) or forward(self, pixels, *more)
        )
        trainer.train(1, step := trainer.objective.step(1))
        assert sum(seen) == len(PAIRS)
        assert sum(len(batch.ids) for batch in step.batches) < step.tokens / 2


def test_equal_rewards_have_no_advantage():
    assert advantages_of(np.array([[0.1, 0.1, 0.1], [0, 1, 2]])).tolist() == [[0, 0, 0], [-1 / 1.0001, 0, 1 / 1.0001]]


def test_a_reward_that_fails_stops_the_run_after_saving(tmp_path):
    recipe = recipe_for(
        tmp_path,
        "grpo",
        f"train.grpo.rewards={{'{tmp_path}/rewards.py:broken': 1}}",
        "data.seed=1",
        "train.batch_size=1",
    )
    order = [int(prepare(recipe).dataset.step(number).rows[0]) for number in range(1, 5)]
    done = order.index(3)
    assert done > 0
    with pytest.raises(InputError, match=rf"(?s)rows.jsonl, row 4.*gave nan.*Step {done} is saved"):
        train_model(recipe, ["train.steps=4"])
    assert (tmp_path / f"run/checkpoints/step-{done:06}").is_dir()


def test_rewards_may_be_metrics_and_functions_of_this_process(tmp_path):
    def topical(prediction, row):
        rows.append((row["topic"], row["answer"]))
        return 1.0

    rows, recipe = [], recipe_for(tmp_path, "grpo", "train.steps=1", images=False)
    write_rows(tmp_path, [{"question": "Which?", "answer": "that", "topic": "things"}], images=False)
    (row,) = figures(train_model(recipe, {"train.grpo.rewards": {topical: 0.5, "exact": 1}}).output)
    assert (row["reward"], row["reward/exact"], row["equal_groups"], row["grad_norm"]) == (0.5, 0, 1, 0)
    assert rows == [("things", "that")] * 3


@pytest.mark.parametrize(
    ("objective", "setting", "message"),
    [
        ("grpo", "parallel.tp=2", "no parallel.tp"),
        ("grpo", "train.grpo.beta=0.1 parallel.engine=deepspeed", "needs parallel.engine=torch"),
        ("grpo", "train.grpo.rewards={exakt: 1}", "Did you mean exact"),
        ("dpo", "train.label_smoothing=0.1", "label_smoothing"),
        ("dpo", "train.objective=sft", "train.objective=dpo"),
        ("grpo", "train.objective=dpo", "no rejected answer"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, objective, setting, message):
    with pytest.raises(InputError, match=message):
        prepare(recipe_for(tmp_path, objective, *setting.split(" ", setting.count("=") - 1)))


def test_pairs_choose_dpo_and_its_rate(tmp_path):
    data = write_rows(tmp_path, [{"question": "Which?", "chosen": "This", "rejected": "That"}])
    tiny = [f"data.train={data}", "model={language: llama-tiny, vision: vit-tiny}"]
    shipped = load_recipe("smolvlm-lora").train.lr
    chosen = [[], ["train.lr=3e-6"], [f"train.lr={shipped}"]]
    rates = [prepare(load_recipe("smolvlm-lora", tiny + own)).recipe.train for own in chosen]
    assert [(each.objective, each.lr) for each in rates] == [("dpo", 1e-5), ("dpo", 3e-6), ("dpo", shipped)]


def test_a_run_cannot_change_its_objective(tmp_path):
    train_model(recipe := recipe_for(tmp_path, "simpo", images=False), callbacks=lambda _: True)
    with pytest.raises(InputError, match="objective was simpo and is now dpo"):
        train_model(recipe, ["train.objective=dpo", "train.allow_changes=true"])


def test_check_shows_both_answers_and_names_the_pairs_that_teach_nothing(tmp_path, warnings):
    recipe = recipe_for(tmp_path, "auto", "data.max_length=100", images=False)
    answers = [("This", "That"), ("Same", "Same"), ("word " * 30 + "a", "word " * 30 + "b")]
    write_rows(tmp_path, [{"prompt": "Which?", "chosen": a, "rejected": b} for a, b in answers], images=False)
    report = json.loads(json.dumps(check_data(recipe).as_dict()))
    assert [(each["targets"], each["rejected"]) for each in report["samples"]] == [(["This"], ["That"])]
    equal, cut = check_data(recipe).problems
    assert (equal.row, cut.row) == (2, 3) and "the same" in equal.reason and "max_length" in cut.reason
    assert len(prepare(recipe).dataset.train_rows) == 1 and "Dropping 1 of 3 pairs" in "".join(warnings)


def test_references_that_cannot_reward_are_found_before_training(tmp_path):
    recipe = recipe_for(tmp_path, "grpo", "train.grpo.rewards={json: 1}", images=False)
    answers = [{"answer": {"total": 3}}, {}, {"answer": "three"}]
    write_rows(tmp_path, [{"question": "How much?"} | each for each in answers], images=False)
    with pytest.raises(InputError, match="row 2: the row has no reference"):
        prepare(recipe)
    assert prepare(load_recipe(recipe, ["data.on_error=skip"])).dataset.train_rows.tolist() == [0, 2]
    (error,) = check_data(recipe).errors
    assert "row 3" in error and "no JSON" in error


def test_answers_from_logits_that_overflowed_are_written_again_in_fp32(tmp_path, monkeypatch):
    recipe = recipe_for(tmp_path, "grpo", "train.steps=2", images=False)
    wanted, logits = figures(train_model(recipe, [f"output={tmp_path}/fp32"]).output), Model.logits

    def not_finite(self, *args):
        return logits(self, *args) * (np.nan if self.language.output.weight.dtype == torch.float16 else 1)

    monkeypatch.setattr(Model, "logits", not_finite)
    assert figures(train_model(recipe, ["train.precision=fp16"]).output) == wanted


def test_reasoning_that_the_template_opened_and_the_limit_cut_earns_nothing(tmp_path):
    recipe = recipe_for(tmp_path, "grpo", "train.grpo.rewards={exact: 1}", images=False)
    write_rows(tmp_path, [{"question": "Which?", "answer": "B"}], images=False)
    corpus, earned = prepare(recipe).dataset.corpus, []
    for cue in ("Which?", "Which?<think>\n"):
        ids, tokens = corpus.processor.encode_text([cue, "B"])
        group = [Rollout(list(tokens), cut=True)]
        _reward(group, 0, Example(np.array(ids), np.array(ids)), corpus, Rewards({"exact": 1}, corpus, [0]))
        earned += group[0].rewards
    assert earned == [1, 0]


def test_two_lambdas_are_two_rewards(tmp_path):
    recipe = recipe_for(tmp_path, "grpo", "train.steps=1", images=False)
    (row,) = figures(train_model(recipe, {"train.grpo.rewards": {lambda *_: 1.0: 1, lambda *_: 0.5: 4}}).output)
    assert (row["reward"], row["reward/<lambda>"], row["reward/<lambda>2"]) == (3, 1, 0.5)


def test_other_rewards_are_not_compared_with_the_best_so_far(tmp_path):
    recipe = recipe_for(tmp_path, "grpo", "data.valid_fraction=0.25", "train.steps=2", images=False)
    train_model(recipe, callbacks=lambda _: True)
    train_model(recipe, [f"train.grpo.rewards={{'{tmp_path}/rewards.py:short': 0.01}}", "train.allow_changes=true"])
    assert (tmp_path / "run/best.1").is_dir()


def test_a_reference_that_overflows_fp16_is_measured_in_fp32(tmp_path):
    model = {"pretrained": str(overflowing(save_tiny("llava", tmp_path / "sound"), tmp_path / "model"))}
    recipe = recipe_for(tmp_path, "dpo", "train.steps=1", "train.precision=fp16", model=model)
    assert train_model(recipe).loss == pytest.approx(np.log(2))


def test_a_note_that_is_called_rejected_chooses_no_objective(tmp_path):
    recipe = recipe_for(tmp_path, "auto", images=False)
    write_rows(tmp_path, [{"question": "Which?", "answer": "This", "rejected": "The photo is blurred"}], images=False)
    with pytest.raises(InputError, match=r"train\.objective=dpo.*ignore=\[rejected\]"):
        prepare(recipe)


def test_a_run_may_be_scored_by_a_function_of_this_process(tmp_path):
    recipe = recipe_for(tmp_path, "simpo", "train.steps=1", images=False)
    section = {"questions": [{"question": "Which?"}], "metric": lambda prediction, row: 0.25, "max_new_tokens": 1}
    assert train_model(recipe, {"eval": section}).score == 25


def test_a_reward_may_move_with_its_run(tmp_path):
    def recipe_in(name):
        (tmp_path / name).mkdir(exist_ok=True)
        return recipe_for(tmp_path / name, "grpo", images=False)

    old, new = recipe_in("old"), recipe_in("new")
    assert any("rewards.py" in key for key in compare_recipes(old, new)[0]), "while both are there, it is a choice"
    shutil.rmtree(tmp_path / "old")
    assert compare_recipes(old, new) == ({}, ["data.train", "train.grpo.rewards"])


@pytest.mark.gpu
def test_rollouts_on_a_gpu_come_from_the_weights_of_their_step(tmp_path):
    settings = LORA, "train.precision=bf16", "train.lr=0.05", "train.compile=false", "train.grpo.beta=0.1"
    with started(recipe_for(tmp_path, "grpo", *settings)) as trainer:
        for number in (1, 2, 3):
            trainer.train(number, step := trainer.objective.step(number))
            now, at_first = (
                -float(torch.cat([*each.values()]).sum()) for each in (step.loss.seen, step.loss.reference)
            )
            surprise = sum(each.surprise for group in trainer.objective.groups for each in group)
            assert surprise == pytest.approx(now, rel=2e-3)
    assert abs(surprise - at_first) > 3 * abs(surprise - now)


@pytest.mark.gpu
def test_pairs_learn_the_same_with_cuda_graphs(tmp_path):
    def losses(name, replays):
        recipe = recipe_for(tmp_path, "dpo", LORA, "train.precision=fp32", "train.lr=0.01", f"output={tmp_path / name}")
        with started(recipe) as trainer:
            assert trainer.replay is not None
            if not replays:
                trainer.model.language.replay = None
            found = torch.stack([trainer.train(number, trainer.objective.step(number)) for number in (1, 2, 3)])
            assert bool(trainer.replay and trainer.replay._graphs) == replays
        return found

    torch.testing.assert_close(losses("replayed", True), losses("launched", False), rtol=1e-3, atol=0)

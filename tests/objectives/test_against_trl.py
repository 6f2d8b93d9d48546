"""The loss and every gradient, against TRL's own trainers on the same tokens."""

import copy
import warnings

import numpy as np
import pytest
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.objectives.support import recipe_for, started
from tests.support.compare import assert_same_tensors
from vlm import export_model, train_model
from vlm.batch import IGNORE_INDEX
from vlm.models.families import Naming
from vlm.nn.parameters import shards
from vlm.weights.lazy import as_theirs, computed

pytestmark = pytest.mark.slow
ON_A_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Trained for a moment, so that some of its answers end."""
    folder = tmp_path_factory.mktemp("base")
    settings = ["data.columns.answer=rejected", "data.columns.ignore=[chosen]", "train.steps=12", "train.lr=1e-2"]
    return export_model(train_model(recipe_for(folder, "sft", *settings, images=False)).output, folder / "export")


def in_their_names(trainer, tensors):
    place = Naming(trainer.job.source.config, "llama").of_modules().place
    ours = {name: each.tensor[tuple(map(slice, each.spec.shape))] for name, each in tensors.items()}
    theirs = as_theirs({name: computed(each.shape, each.clone) for name, each in ours.items()}, place)
    return {name: each.read() for name, each in theirs.items()}


def second_step(trainer, base):
    """After one update, so that the model and its reference differ. Also gives transformers' copies of the two."""
    trainer.train(1, trainer.objective.step(1))
    loss = trainer.engine.backward(step := trainer.objective.step(2))
    policy = copy.deepcopy(reference := AutoModelForCausalLM.from_pretrained(base))
    weights = {name: each for name, each in shards(trainer.model).items() if name in trainer.engine.gradients()}
    assert not policy.load_state_dict(in_their_names(trainer, weights), strict=False).unexpected_keys
    return step, loss, policy, reference


def assert_same(trainer, loss, policy, wanted):
    wanted.backward()
    assert float(loss) == pytest.approx(wanted.item(), rel=1e-4, abs=1e-6)
    theirs = {name: each.grad for name, each in policy.named_parameters()}
    assert all(each.any() for each in theirs.values())
    assert_same_tensors(in_their_names(trainer, trainer.engine.gradients()), theirs)


def padded(rows, value=0, side="right"):
    return pad_sequence([torch.as_tensor(np.asarray(row)) for row in rows], True, value, side)


def their_trainer(kind, base, policy, arguments, **more):
    rows = Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * 12)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    with warnings.catch_warnings(action="ignore"):
        return kind(model=policy, args=arguments, train_dataset=rows, processing_class=tokenizer, **more)


@pytest.mark.parametrize("sft", [0, 0.3])
def test_dpo(base, tmp_path, sft):
    from trl import DPOConfig, DPOTrainer

    settings = ["train.dpo.beta=0.2", f"train.dpo.sft={sft}", "train.token_budget=100"]
    with started(recipe_for(tmp_path, "dpo", *settings, model={"pretrained": str(base)}, images=False)) as trainer:
        step, loss, policy, reference = second_step(trainer, base)
        assert len(step.batches) > 1 and all(batch.boundaries.shared for batch in step.batches)
        pairs = list(trainer.job.dataset.step(2))
        sides = [*pairs, *(each.rejected for each in pairs)]
        arguments = DPOConfig(tmp_path, beta=0.2, loss_type=["sigmoid", "sft"], loss_weights=[1, sft], **ON_A_CPU)
        theirs = their_trainer(DPOTrainer, base, policy, arguments, ref_model=reference)
        inputs = {
            "input_ids": padded([each.ids for each in sides]),
            "attention_mask": padded([np.ones_like(each.ids) for each in sides]),
            "completion_mask": padded([np.append(0, each.targets[:-1] != IGNORE_INDEX) for each in sides]),
        }
        assert_same(trainer, loss, policy, theirs._compute_loss(policy, inputs, False))


@pytest.mark.parametrize("objective", ["orpo", "simpo"])
def test_without_a_reference(base, tmp_path, objective, monkeypatch):
    """TRL's ORPO also learns the prompts, so there the ordinary loss is left out on both sides."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from trl.experimental import cpo, orpo

    settings = ["train.orpo.sft=0"] if objective == "orpo" else ["train.simpo.sft=0.3"]
    with started(recipe_for(tmp_path, objective, *settings, model={"pretrained": str(base)}, images=False)) as trainer:
        _, loss, policy, _ = second_step(trainer, base)
        pairs, batch = list(trainer.job.dataset.step(2)), {}
        for name, side in (("chosen", pairs), ("rejected", [each.rejected for each in pairs])):
            batch[f"{name}_input_ids"] = padded([each.ids for each in side])
            batch[f"{name}_attention_mask"] = padded([np.ones_like(each.ids) for each in side])
            batch[f"{name}_labels"] = padded(
                [np.append(IGNORE_INDEX, each.targets[:-1]) for each in side], IGNORE_INDEX
            )
        if objective == "orpo":
            theirs = their_trainer(orpo.ORPOTrainer, base, policy, orpo.ORPOConfig(tmp_path, **ON_A_CPU))
            wanted = -theirs.odds_ratio_loss(*theirs.concatenated_forward(policy, batch)[:2])[0].mean()
        else:
            arguments = cpo.CPOConfig(tmp_path, loss_type="simpo", beta=2.0, cpo_alpha=0.3, **ON_A_CPU)
            wanted = their_trainer(cpo.CPOTrainer, base, policy, arguments).get_batch_loss_metrics(policy, batch)[0]
        assert_same(trainer, loss, policy, wanted)


@pytest.mark.parametrize(("beta", "mask_cut"), [(0, False), (0.5, True)])
def test_grpo(base, tmp_path, beta, mask_cut):
    from trl import GRPOConfig, GRPOTrainer

    rewards = f"train.grpo.rewards={{'{tmp_path}/rewards.py:even_rows': 2}}"
    settings = [rewards, "train.grpo.temperature=0.8", f"train.grpo.beta={beta}", f"train.grpo.mask_cut={mask_cut}"]
    settings += ["train.grpo.max_new_tokens=16", "train.grpo.group=4"]
    with started(recipe_for(tmp_path, "grpo", *settings, model={"pretrained": str(base)}, images=False)) as trainer:
        step, loss, policy, reference = second_step(trainer, base)
        groups = trainer.objective.groups
        rollouts = [each for group in groups for each in group]
        prompts = [each.ids for each in trainer.job.dataset.step(2) for _ in range(4)]
        assert len({each.cut for each in rollouts}) == 2
        assert beta or len(step.batches[0].owners.unique()) <= len(rollouts) / 2 + 1, "equal groups are left out"

        arguments = {"num_generations": 4, "per_device_train_batch_size": 16, "temperature": 0.8}
        theirs = their_trainer(
            GRPOTrainer, base, policy, GRPOConfig(tmp_path, **arguments, **ON_A_CPU), reward_funcs=len
        )
        theirs.beta, theirs.current_gradient_accumulation_steps = beta, 1
        totals = 2 * torch.tensor([[each.rewards[0] for each in group] for group in groups])
        inputs = {
            "prompt_ids": padded(prompts, side="left"),
            "prompt_mask": padded(map(np.ones_like, prompts), side="left"),
            "completion_ids": padded([each.tokens for each in rollouts]),
            "completion_mask": padded([[int(not (mask_cut and each.cut))] * len(each.tokens) for each in rollouts]),
            "advantages": ((totals - totals.mean(1, keepdim=True)) / (totals.std(1, keepdim=True) + 1e-4)).flatten(),
        }
        inputs["num_items_in_batch"] = inputs["completion_mask"].sum()
        ids, mask = (torch.cat([inputs[f"prompt_{key}"], inputs[f"completion_{key}"]], 1) for key in ("ids", "mask"))
        with torch.no_grad():
            logits = reference(ids, mask).logits[:, -inputs["completion_ids"].shape[1] - 1 : -1] / 0.8
        inputs["ref_per_token_logps"] = logits.log_softmax(2).gather(2, inputs["completion_ids"][..., None])[..., 0]
        assert_same(trainer, loss, policy.train(), theirs._compute_loss(policy, inputs))

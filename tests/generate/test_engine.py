from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.models.test_packing import CONFIG, VOCABULARY, example, pixels
from tests.support.generators import generate
from tests.support.models import randomized
from vlm.batch import IGNORE_INDEX, Example
from vlm.data.packing import Group, pack
from vlm.errors import InputError
from vlm.generate.sampling import Sampling
from vlm.models.language import parse_decoder
from vlm.models.model import Model

GPT2 = parse_decoder(
    {
        "family": "gpt2",
        "width": 16,
        "layers": 2,
        "heads": 4,
        "mlp_width": 24,
        "vocab_size": VOCABULARY,
        "max_positions": 24,
    }
)


def processor(stop_ids=()):
    return SimpleNamespace(pixels=pixels, stop_ids=stop_ids, id_fault=lambda *_: None)


def prompt(symbols):
    sample = example(symbols, answer=[IGNORE_INDEX])
    return Example(sample.ids, sample.targets, sample.images)


@torch.no_grad()
def uncached(model, start, count, stop_ids):
    answer = []
    while len(answer) < count:
        ids = np.concatenate([start.ids, answer]).astype(np.int64)
        token = int(model.logits(pack([Group((Example(ids, ids, start.images),))], pixels))[-1].argmax())
        if token in stop_ids:
            break
        answer.append(token)
    return answer


@pytest.mark.parametrize("decoder", [CONFIG.language, GPT2], ids=["llama", "gpt2"])
def test_a_cached_batch_gives_each_prompts_own_uncached_answer(decoder):
    model = randomized(Model(CONFIG.replace(language=decoder)), noise=0.7)
    prompts = [prompt(symbols) for symbols in ("123", "1a2b3", "1a24", "1a24", "b", "7")]
    endless = [uncached(model, each, 8, ()) for each in prompts]
    assert len({tuple(answer) for answer in endless}) > 3
    assert generate(model, processor(), prompts, max_new_tokens=8) == endless

    stop_ids = (endless[1][2],)
    stopped = [uncached(model, each, 8, stop_ids) for each in prompts]
    assert len({len(answer) for answer in stopped}) > 1
    assert generate(model, processor(stop_ids), prompts, max_new_tokens=8) == stopped


def test_a_vanishing_temperature_is_greedy():
    assert Sampling(temperature=1e-45).choose(torch.tensor([[1.0, 9.0, 3.0]]), torch.rand(1)).tolist() == [1]


def test_generation_ends_where_learned_positions_do():
    model = randomized(Model(CONFIG.replace(language=GPT2)))
    answers = generate(model, processor(), [prompt("1" * 22), prompt("1")], max_new_tokens=6)
    assert [len(answer) for answer in answers] == [3, 6]
    with pytest.raises(InputError, match="25 tokens"):
        generate(model, processor(), [prompt("1" * 25)], max_new_tokens=1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
    ],
)
def test_sampling_draws_from_the_truncated_distribution(options, expected):
    logits = 2 * torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, -1)
    tokens = Sampling(temperature=2, **options).choose(
        logits, torch.rand(20_000, generator=torch.Generator().manual_seed(0))
    )
    assert (tokens.bincount(minlength=4) / len(tokens)).tolist() == pytest.approx(expected, abs=0.015)


def test_top_k_alone_samples():
    assert set(Sampling(top_k=2).choose(torch.tensor([[1.0, 0.9, 0.8]] * 50), torch.arange(50) / 50).tolist()) == {0, 1}

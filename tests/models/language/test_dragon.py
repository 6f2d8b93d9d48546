import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.models.language.dragon_oracle import Oracle
from tests.support.compare import assert_same_tensors
from tests.support.generators import generate
from tests.support.models import assemble, gradient_shards, randomized, text_example
from tests.support.ranks import run_ranks
from vlm.batch import Example
from vlm.data.packing import group_examples, pack
from vlm.errors import InputError
from vlm.generate.sampling import Sampling
from vlm.models.config import ModelConfig
from vlm.models.language import parse_decoder
from vlm.models.model import Model
from vlm.nn.parameters import declared, materialize
from vlm.parallel.stage import Stage
from vlm.parallel.tensor import ALONE, TensorParallel
from vlm.recipe.schema import Lora

VOCABULARY = 37
TINY = {"family": "dragon", "width": 12, "heads": 4, "head_dim": 8, "mlp_width": 15, "vocab_size": VOCABULARY}


def config(pattern="gT", **changes):
    return ModelConfig(language=parse_decoder({**TINY, "pattern": pattern, **changes}, "model.language"))


def build(config, tp=ALONE, **options):
    """Weights are large enough for gates, decays and the cap to matter."""
    model = randomized(Model(config, tp, **options), noise=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("length_gain"):
            parameter.data *= 4
    return model


def examples(*lengths):
    return [text_example(length, VOCABULARY, seed) for seed, length in enumerate(lengths)]


def batch(examples, multiple=1):
    return pack(group_examples(examples, share_prefix=False), multiple=multiple)


@pytest.mark.parametrize(
    "changes",
    [
        {"heads": 8},
        {"heads": 8, "mup": True},
        {"dragon": {"token_shift": False, "gate_attention": False, "attention_key_shrink": 2, "tpa_rank": 3}},
    ],
)
def test_a_packed_stream_matches_the_definition_on_each_sample(changes):
    model, samples = build(config("gTg", **changes)), examples(5, 1, 38, 3)
    decoder, weights = model.config.language, dict(model.named_parameters())
    logits = torch.cat([Oracle(weights, decoder).logits(torch.from_numpy(sample.ids)) for sample in samples])
    logits, packed = logits[:, :VOCABULARY], batch(samples, multiple=8)
    torch.testing.assert_close(model.logits(packed)[: len(logits)], logits, rtol=1e-4, atol=1e-4)

    expected, loss = F.cross_entropy(logits, packed.targets[: len(logits)], reduction="sum"), model(packed)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gain = math.sqrt(decoder.width) if decoder.mup else 1  # the head's backward multiplier over its forward one
    ours, theirs = (torch.autograd.grad(each, list(weights.values())) for each in (loss, gain * expected))
    assert_same_tensors(dict(zip(weights, ours, strict=True)), dict(zip(weights, theirs, strict=True)), rtol=3e-4)


@pytest.mark.parametrize("changes", [{"heads": 8}, {"mup": True, "dragon": {"attention_key_shrink": 2}}])
def test_cached_generation_has_the_logits_of_uncached(changes):
    model, prompts, seen = build(config("gTamT", **changes)), examples(2, 40, 1, 6), []
    stop = VOCABULARY - 1

    class Scripted(Sampling):
        """Answers n at step n, and stops the first prompt early, so that the cache must forget it."""

        def choose(self, logits, generator):
            seen.append(logits)
            tokens = torch.full((len(logits),), len(seen))
            tokens[0] = stop if len(seen) == 2 else tokens[0]
            return tokens

    processor = SimpleNamespace(vocab_size=VOCABULARY, stop_ids={stop}, pixels=None, id_fault=lambda *_: None)
    generate(model, processor, prompts, max_new_tokens=5, sampling=Scripted())
    assert [len(logits) for logits in seen] == [4, 4, 3, 3, 3]
    for step, logits in enumerate(seen):
        for prompt, cached in zip(prompts[-len(logits) :], logits, strict=True):
            ids = np.append(prompt.ids, np.arange(1, step + 1))
            torch.testing.assert_close(cached, model.logits(batch([Example(ids, ids)]))[-1], rtol=1e-4, atol=1e-4)


def gradients(changes, sequence, lora):
    tp = TensorParallel.over(dist.group.WORLD, sequence=sequence) if dist.is_initialized() else ALONE
    model = build(config(**changes), tp, lora=lora)
    model(batch(examples(5, 1, 4, 35), multiple=4)).backward()
    for name, each in declared(model).items():
        gradient = each.tensor.grad
        assert gradient.count_nonzero() == each.shard(gradient).tensor.count_nonzero(), f"{name}'s padding would move"
    return gradient_shards(model)


def test_tensor_parallel_gradients_are_those_of_one_process():
    one_noise_head, two_noise_heads = {"heads": 3}, {"heads": 8, "pattern": "gTam", "mup": True}
    three_noise_heads = {"heads": 6, "dragon": {"noise_heads": 3, "delta_heads": 1}}
    settings = [
        (changes, sequence, lora)
        for changes in (one_noise_head, two_noise_heads, three_noise_heads)
        for sequence, lora in ((False, None), (True, Lora(rank=2)))
    ]
    by_rank = run_ranks(lambda: [gradients(*setting) for setting in settings], 2)
    for setting, shards in zip(settings, zip(*by_rank, strict=True), strict=True):
        assert_same_tensors(assemble(shards), assemble([gradients(*setting)]), rtol=3e-4)


@pytest.mark.parametrize("mup", [False, True])
def test_stages_compute_what_the_whole_does(mup):
    shape, packed = config("gTgT", mup=mup), batch(examples(5, 9))
    first, last = build(shape, stage=Stage(range(3), last=False)), build(shape, stage=Stage(range(3, 4), first=False))
    torch.testing.assert_close(last(packed, first(packed)), build(shape)(packed))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_is_close_to_fp32_and_keeps_the_time_scales_exact(device):
    shape, packed = config(width=64, heads=4, head_dim=32, mup=True), batch(examples(5, 100, 23))
    exact, rounded = randomized(Model(shape)), Model(shape)
    materialize(rounded, device, torch.bfloat16)
    rounded.load_state_dict(exact.state_dict())
    exact(packed).backward()
    rounded(packed.to(device)).backward()
    actual, expected = ({name: each.grad.cpu() for name, each in m.named_parameters()} for m in (rounded, exact))
    assert_same_tensors(actual, expected, rtol=0.15)
    assert {name.rpartition(".")[2] for name in actual if actual[name].dtype == torch.float32} == {"A_log", "dt_bias"}


@pytest.mark.parametrize(("mup", "deviation"), [(False, 0.006), (True, 1.0)])
def test_initial_values(mup, deviation):
    model = Model(config(width=64, heads=128, mup=mup))
    for name, each in declared(model).items():
        value = each.spec.draw(name, seed=0)
        if name.endswith("A_log"):
            assert 1 <= value.exp().min() < 2 and 15 < value.exp().max() <= 16
        elif name.endswith("dt_bias"):
            assert 0.001 <= F.softplus(value).min() < 0.002 and 0.05 < F.softplus(value).max() <= 0.1
        elif name.endswith("lambdas"):
            assert value.std() == pytest.approx(0.1, rel=0.5)
        elif value.dim() == 1:
            assert value.eq(name.endswith("length_gain")).all(), name
        else:
            assert value.std() == pytest.approx(deviation, rel=0.1), name


def test_layers_follow_from_the_pattern_or_repeat_it():
    assert config("gggTg").language.mixers == "gggTg"
    assert config("gT", layers=5).language.mixers == "gTgTg"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pattern": "ggkT"}, r"k \(Kimi delta attention\), which is not implemented"),
        ({"pattern": "gx"}, "must be made of the letters"),
        ({"pattern": ""}, "must be made of the letters"),
        ({"pattern": "gggT", "layers": 2}, "cuts pattern 'gggT' short"),
        ({"heads": 9}, r"heads \(9\).*noise_heads \(2\)"),
        ({"heads": 1}, r"heads \(1\)"),
        ({"dragon": {"delta_key_shrink": 3}}, "delta_key_shrink must divide"),
        ({"mup": True, "tied": True}, "tied: false"),
    ],
)
def test_impossible_shapes_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        config(**changes)

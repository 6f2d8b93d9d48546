import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from transformers.models.mamba.modeling_mamba import MambaMixer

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
from vlm.models.language.mamba import Mamba
from vlm.models.model import Model
from vlm.nn.context import Context
from vlm.nn.parameters import declared, materialize
from vlm.parallel.tensor import ALONE, TensorParallel
from vlm.recipe.schema import Lora

VOCABULARY = 37


def config(width=12, layers=2, vocab_size=VOCABULARY, vocab_multiple=1, **options):
    shape = {"width": width, "layers": layers, "vocab_size": vocab_size, "vocab_multiple": vocab_multiple}
    return ModelConfig(language=parse_decoder(dict(family="mamba", mamba=options, **shape)))


def examples(*lengths):
    return [text_example(length, VOCABULARY, seed) for seed, length in enumerate(lengths)]


def batch(examples, multiple=1):
    return pack(group_examples(examples, share_prefix=False), multiple=multiple)


def named_as_in_transformers(tensors):
    renames = {"ssm.dt_bias": "dt_proj.bias", "ssm.": "", "conv.": "conv1d.", "o_proj.": "out_proj."}
    theirs = {}
    for name, tensor in tensors.items():
        if name.startswith("in_x"):
            theirs[name.replace("in_x", "in_proj")] = torch.cat([tensor, tensors[name.replace("in_x", "in_z")]])
        elif not name.startswith("in_z"):
            theirs[next((name.replace(*pair) for pair in renames.items() if name.startswith(pair[0])), name)] = tensor
    return theirs


@pytest.mark.parametrize(
    "options", [{}, {"d_state": 5, "d_conv": 2, "expand": 3, "dt_rank": 7, "bias": True, "conv_bias": False}]
)
def test_a_packed_stream_matches_transformers_on_each_sample(options):
    torch.manual_seed(0)
    decoder = config(dt_max=2.0, **options).language
    ours, mamba = randomized(Mamba(decoder, 0, ALONE), noise=0.2), decoder.mamba
    their_config = transformers.MambaConfig(
        hidden_size=decoder.width,
        state_size=mamba.d_state,
        conv_kernel=mamba.d_conv,
        expand=mamba.expand,
        time_step_rank=mamba.dt_rank,
        use_bias=mamba.bias,
        use_conv_bias=mamba.conv_bias,
    )
    theirs = MambaMixer(their_config, 0)
    theirs.load_state_dict(named_as_in_transformers(ours.state_dict()))
    lengths = [5, 1, 4, 70]
    x = torch.randn(sum(lengths), decoder.width, requires_grad=True)
    d_out = torch.randn_like(x)

    def results(mixer, out):
        names, parameters = zip(*mixer.named_parameters(), strict=True)
        gradients = torch.autograd.grad(out, [x, *parameters], d_out)
        return dict(zip(["out", "x", *names], [out, *gradients], strict=True))

    context = Context(batch(examples(*lengths)).boundaries, None, None)
    actual = named_as_in_transformers(results(ours, ours.o_proj(ours(x, context))))
    assert_same_tensors(actual, results(theirs, torch.cat([theirs(part[None])[0] for part in x.split(lengths)])))


def test_changing_a_sample_does_not_move_the_next():
    model = randomized(Model(config()), noise=0.2)
    first, *rest = examples(5, 1, 4)
    logits = model.logits(batch([first, *rest]))
    changed = model.logits(batch([text_example(5, VOCABULARY, seed=9), *rest]))
    assert torch.equal(logits[5:], changed[5:])
    torch.testing.assert_close(logits, torch.cat([model.logits(batch([each])) for each in [first, *rest]]))


@pytest.mark.parametrize(("d_conv", "device"), [(1, "cpu"), (4, "cpu"), pytest.param(4, "cuda", marks=pytest.mark.gpu)])
def test_cached_generation_has_the_logits_of_uncached(d_conv, device):
    model = randomized(Model(config(d_conv=d_conv)), noise=0.3).to(device)
    prompts, steps, seen = examples(2, 40, 1, 6), 5, []
    stop = VOCABULARY - 1

    class Scripted(Sampling):
        """Answers n at step n, and stops the first prompt early, so that the cache must forget it."""

        def choose(self, logits, generator):
            seen.append(logits.clone())
            tokens = torch.full((len(logits),), len(seen), device=device)
            tokens[0] = stop if len(seen) == 2 else tokens[0]
            return tokens

    processor = SimpleNamespace(vocab_size=VOCABULARY, stop_ids={stop}, pixels=None, id_fault=lambda *_: None)
    generate(
        model, processor, prompts, max_new_tokens=steps, sampling=Scripted(top_k=1)
    )  # a GPU would skip a plain `choose`
    assert [len(logits) for logits in seen] == [4, 4, 3, 3, 3]
    for step, logits in enumerate(seen):
        for prompt, cached in zip(prompts[-len(logits) :], logits, strict=True):
            ids = np.append(prompt.ids, np.arange(1, step + 1))
            torch.testing.assert_close(cached, model.logits(batch([Example(ids, ids)]).to(device))[-1])


def gradients(sequence=False, lora=None):
    tp = TensorParallel.over(dist.group.WORLD, sequence=sequence) if dist.is_initialized() else ALONE
    # 21 channels divide by neither 2 nor 4.
    model = randomized(Model(config(width=7, expand=3, bias=True), tp, lora=lora), noise=0.2)
    model(batch(examples(5, 1, 4, 35), multiple=4)).backward()
    for name, each in declared(model).items():
        gradient = each.tensor.grad
        assert gradient.count_nonzero() == each.shard(gradient).tensor.count_nonzero(), f"{name}'s padding would move"
    return gradient_shards(model)


@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallel_gradients_are_those_of_one_process(ranks):
    settings = [(sequence, lora) for sequence in (False, True) for lora in (None, Lora(rank=2))]
    expected = [assemble([gradients(*setting)]) for setting in settings]
    by_rank = run_ranks(lambda: [gradients(*setting) for setting in settings], ranks)
    for wanted, shards in zip(expected, zip(*by_rank, strict=True), strict=True):
        assert_same_tensors(assemble(shards), wanted)


@pytest.mark.parametrize(("multiple", "count"), [(1, 64_820_224), (8, 64_822_272)])
def test_the_parameter_count_is_that_of_transformers(multiple, count):
    model = Model(config(width=1024, vocab_size=50_278, vocab_multiple=multiple))
    assert model.count_parameters() == {"language": count}


def initial_values(**options):
    mixer = Mamba(config(width=256, layers=3, **options).language, 0, ALONE)
    return {name: each.spec.draw(name, seed=0) for name, each in declared(mixer).items()}


def assert_bounds(tensor, low, high):
    assert (tensor.min(), tensor.max()) == pytest.approx((low, high), abs=0.01 * (high - low))


def test_default_initial_values():
    values = initial_values(bias=True)
    fan_ins = {"in_x": 256, "in_z": 256, "conv": 4, "x_proj": 512, "dt_proj": 16, "o_proj": 512 * 3}
    for name, fan_in in fan_ins.items():
        assert_bounds(values[f"{name}.weight"], -(fan_in**-0.5), fan_in**-0.5)
    assert_bounds(values["conv.bias"], -0.5, 0.5)
    assert_bounds(F.softplus(values["ssm.dt_bias"]).log(), math.log(0.001), math.log(0.1))
    torch.testing.assert_close(values["ssm.A_log"].exp(), torch.arange(1.0, 17).expand(512, 16))
    assert values["ssm.D"].eq(1).all()
    assert not any(values[f"{name}.bias"].any() for name in ("in_x", "in_z", "o_proj"))


def test_options_of_the_initial_values():
    values = initial_values(dt_min=1e-6, dt_max=0.5, dt_init_floor=0.01, dt_scale=2, n_residuals_per_layer=6)
    assert_bounds(F.softplus(values["ssm.dt_bias"]).log(), math.log(0.01), math.log(0.5))
    assert_bounds(values["dt_proj.weight"], -0.5, 0.5)
    assert_bounds(values["o_proj.weight"], -1 / 96, 1 / 96)
    values = initial_values(dt_init="constant", dt_rank=4, rescale_prenorm_residual=False)
    assert values["dt_proj.weight"].eq(0.5).all()
    assert_bounds(values["o_proj.weight"], -(512**-0.5), 512**-0.5)


def test_the_scans_parameters_stay_fp32_and_do_not_decay():
    exact, rounded = randomized(Model(config())), Model(config())
    materialize(rounded, dtype=torch.bfloat16)
    rounded.load_state_dict(exact.state_dict())
    loss = rounded(batch(examples(5, 40)))
    loss.backward()
    assert loss.item() == pytest.approx(exact(batch(examples(5, 40))).item(), rel=1e-2)
    for name in ("A_log", "D", "dt_bias"):
        each = declared(rounded)[f"language.blocks.0.mixer.ssm.{name}"]
        assert each.tensor.grad.dtype == torch.float32
        assert not each.spec.decays


def test_reversed_bounds_of_the_step_are_refused():
    with pytest.raises(InputError, match="dt_min"):
        config(dt_min=0.5, dt_max=0.1)

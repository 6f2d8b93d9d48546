"""Whatever else the generator is doing, a request gets the answer that it would get alone and without a cache."""

import sys
from collections import ChainMap
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.generate.test_engine import processor, prompt, uncached
from tests.models.test_packing import CONFIG, VOCABULARY, pixels
from tests.support.kernels import interpreted
from tests.support.models import randomized
from vlm.data.conversation import Conversation, Turn
from vlm.errors import InputError, RunError
from vlm.evaluate import answering
from vlm.generate import native
from vlm.generate.engine import events
from vlm.generate.generator import Request
from vlm.generate.native import NativeGenerator
from vlm.generate.sampling import GREEDY, Sampling
from vlm.models.language import parse_decoder
from vlm.models.model import Model
from vlm.recipe.schema import Lora
from vlm.weights.source import load_model

SIZES = {"width": 16, "heads": 4, "mlp_width": 24, "vocab_size": VOCABULARY}
DECODERS = {
    "llama": CONFIG.language,
    "hybrid": parse_decoder({"family": "dragon", "pattern": "gTam", "head_dim": 8, **SIZES}),
}
STOP = (3,)


def build(decoder="llama"):
    return randomized(Model(CONFIG.replace(language=DECODERS[decoder])), noise=0.5).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def model():
    return build()


def answers_of(generator, *requests):
    for request in requests:
        generator.submit(request)
    seen = list(events(generator))
    return [[each.token for each in seen if each.request is request and each.token is not None] for request in requests]


def greedy(logits, _):
    scores, tokens = logits.double().log_softmax(1).max(1)
    return torch.stack([tokens, scores], dim=1)


prompts = st.builds(str.__add__, st.sampled_from(["1", "a", "12a", "12b", "124124a"]), st.text("12ab", max_size=2))
# A prompt, the answer's length, the steps until the next request comes, and the step at which its client leaves.
arrivals = st.tuples(prompts, st.integers(1, 7), st.integers(0, 2), st.none() | st.integers(0, 8))


@pytest.mark.parametrize("decoder", DECODERS)
def test_requests_come_and_go_in_a_cache_of_any_size(decoder, monkeypatch):
    model, expected = build(decoder), {}
    monkeypatch.setattr(native, "HEADROOM", 0)  # so that sequences have to give way
    monkeypatch.setattr("vlm.generate.draft.is_fused", lambda _: True)  # as on a GPU, where a step may start early
    monkeypatch.setitem(sys.modules, "vlm.kernels.sampling.fused", SimpleNamespace(draw_and_score=greedy))

    @settings(max_examples=25, derandomize=True, deadline=None)
    @given(
        st.lists(arrivals, min_size=3, max_size=7), st.integers(1, 4), st.sampled_from([8, 24, 32, 500]), st.booleans()
    )
    def check(script, seats, cache_tokens, runs_ahead):
        requests = [Request(prompt(symbols), length) for symbols, length, *_ in script]
        got, ended, left, step = {each: [] for each in requests}, set(), set(), 0
        comes = [sum(wait for _, _, wait, _ in script[:index]) for index in range(len(script))]
        with closing(NativeGenerator(model, processor(STOP), seats, cache_tokens)) as generator:
            generator.runs_ahead = runs_ahead
            while len(generator) or step <= comes[-1]:
                for request, start, (*_, leaves) in zip(requests, comes, script, strict=True):
                    if step == start:
                        generator.submit(request)
                    if leaves is not None and step == start + leaves:
                        generator.cancel(request)
                        left.add(request)
                for event in generator.step():
                    assert event.request not in ended | left and event.error is None
                    got[event.request] += [] if event.token is None else [event.token]
                    ended |= {event.request} if event.end else set()
                step += 1
            pages = generator._pages
            assert pages.make_room(len(pages) - 1) and len(pages._free) == len(pages) - 1, "a page is lost"
        for request, (symbols, length, *_) in zip(requests, script, strict=True):
            if symbols not in expected:
                expected[symbols] = uncached(model, request.prompt, 7, STOP)
            assert request in ended | left
            assert got[request] == expected[symbols][: length if request in ended else len(got[request])]

    check()
    assert len({tuple(answer) for answer in expected.values()}) > 5


def test_the_cache_stays_within_its_limit(model):
    with closing(NativeGenerator(model, processor(), 8, cache_tokens=80)) as generator:
        answers_of(generator, *(Request(prompt(f"{number}a"), 20) for number in range(40)))
        assert {len(pool) for pool in generator._runner.cache.keys.values()} == {80}


def test_a_shared_start_is_computed_and_stored_once(model, monkeypatch):
    computed, decoded, logits = [], [], Model.logits
    monkeypatch.setattr(Model, "logits", lambda *args: computed.append(len(args[1].ids)) or logits(*args))
    counting = SimpleNamespace(**vars(processor()) | {"pixels": lambda each: decoded.append(each.key) or pixels(each)})
    with closing(NativeGenerator(model, counting, 4)) as generator:
        answers_of(generator, *(Request(prompt(f"12a{last}"), 1) for last in "456"))
        answers_of(generator, Request(prompt("12a7"), 1), Request(prompt("12b7"), 1))
        assert (computed, decoded) == ([2 + 4 + 3, 1 + 4 + 1], ["a", "b"])
        assert len(generator._pages) - 1 - len(generator._pages._free) == sum(computed)


def test_a_seeded_sample_repeats_among_any_neighbours(model):
    def sample(seed, *neighbours, cache_tokens=None):
        with closing(NativeGenerator(model, processor(), 4, cache_tokens)) as generator:
            return answers_of(generator, *neighbours, Request(prompt("1a"), 24, Sampling(3, seed=seed)))[-1]

    others = [Request(prompt("2b"), 30, Sampling(3)), Request(prompt("1a"), 5, Sampling(top_k=2, seed=1))]
    assert sample(1) == sample(1, *others) == sample(1, *others, cache_tokens=45) != sample(2)


def test_an_image_that_cannot_be_decoded_fails_its_own_request(model):
    def failing(source):
        if source.key == "b":
            raise InputError("b is damaged")
        return pixels(source)

    bad, good = Request(prompt("1b"), 3), Request(prompt("1a"), 1)
    with closing(NativeGenerator(model, SimpleNamespace(**vars(processor()) | {"pixels": failing}), 4)) as generator:
        generator.submit(bad)
        generator.submit(good)
        failed, answered = generator.step()
        assert (failed.request, str(failed.error), len(generator)) == (bad, "b is damaged", 0)
        assert [answered.token] == uncached(model, good.prompt, 1, ())


def test_questions_that_are_tokenized_on_the_way_get_the_same_answers(tiny, monkeypatch):
    model, own = load_model(tiny("llava"), "fp32")
    asked = {
        text: answering.Request(Conversation((Turn("user", (text,)),)), 0) for text in ("a", "b c d", "e", "f g", "h")
    }
    run = partial(answering.answer, model, own, asked, answering.Decoding(4, batch_size=3))
    expected, generator = ChainMap(*run()), NativeGenerator(model, own, 3)
    generator.runs_ahead = True
    monkeypatch.setattr(answering, "new_generator", lambda *_, **__: generator)
    monkeypatch.setattr(answering, "PASS_PROMPTS", 1)
    assert ChainMap(*run()) == expected and len(set(expected.values())) > 1


def test_an_interrupt_in_a_pass_spoils_no_later_answer(model):
    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    with closing(NativeGenerator(model, processor(), 4)) as generator:
        answers_of(generator, Request(prompt("4"), 1))
        hook = model.decoder_blocks()[-1].register_forward_pre_hook(interrupt)
        with pytest.raises(KeyboardInterrupt):
            answers_of(generator, first := Request(prompt("12a1"), 4))
        generator.cancel(first)
        assert answers_of(generator, Request(prompt("12a2"), 6)) == [uncached(model, prompt("12a2"), 6, ())]


def test_only_a_prompt_that_does_not_fit_alone_fails(model, monkeypatch):
    large, small, logits = Request(prompt("1" * 30), 2), Request(prompt("2a"), 4), Model.logits
    expected = uncached(model, small.prompt, 4, ())

    def cramped(self, batch, cache):
        if len(batch.ids) > 20:
            raise torch.OutOfMemoryError
        return logits(self, batch, cache)

    monkeypatch.setattr(Model, "logits", cramped)
    with closing(NativeGenerator(model, processor(), 4)) as generator:
        generator.submit(large)
        with pytest.raises(RunError, match="30 tokens"):
            answers_of(generator, small)
        assert [event.token for event in events(generator)] == expected


def test_log_probabilities_are_the_models_own(model):
    with closing(NativeGenerator(model, processor(), 1)) as generator:
        generator.submit(Request(prompt("1a"), 1, Sampling(temperature=9, seed=0), alternatives=VOCABULARY))
        (event,) = generator.step()
    scores = dict(event.alternatives)
    assert next(iter(scores)) == uncached(model, prompt("1a"), 1, ())[0]
    assert torch.tensor([*scores.values()]).exp().sum() == pytest.approx(1)
    assert event.log_probability == scores[event.token]


def adapted():
    """With all that the fused kernels take: norms of queries and keys, biases and adapters."""
    language = CONFIG.language.replace(qk_norm=True, qkv_bias=True)
    model = Model(CONFIG.replace(language=language), lora=Lora(rank=2))
    return randomized(model, noise=0.5).eval().requires_grad_(False)


def mixed_answers(model, runs_ahead=False):
    samplings = {
        "123": GREEDY,
        "1a2b3": Sampling(2, seed=1),
        "1a24": Sampling(top_k=3, seed=2),
        "b": GREEDY,
        "7": GREEDY,
    }
    requests = [Request(prompt(each), 12 - 2 * len(each), sampling) for each, sampling in samplings.items()]
    with closing(NativeGenerator(model, processor(STOP), 4)) as generator:
        generator.runs_ahead = runs_ahead
        return answers_of(generator, *requests), len(generator._runner._graphs)


@interpreted
def test_the_fused_kernels_give_the_same_answers(monkeypatch):
    model = adapted()
    expected = mixed_answers(model)
    for module in ("nn.decoding.use_triton", "nn.attention.is_fused", "kernels.sampling.use_triton"):
        monkeypatch.setattr(f"vlm.{module}", lambda *_: True)
    assert mixed_answers(model, runs_ahead=True) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("decoder", ["hybrid", "adapted"])
def test_cuda_graphs_give_the_answers_of_the_cpu(decoder):
    model = adapted() if decoder == "adapted" else build(decoder)
    expected, _ = mixed_answers(model)
    for _ in range(2):  # the second generator records into the memory of the first
        answers, graphs = mixed_answers(model.cuda(), runs_ahead=True)
        assert answers == expected and graphs

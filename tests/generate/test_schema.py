import json
import socket
import sys

import jsonschema
import numpy as np
import pytest
import sentencepiece
from tokenizers import decoders

from tests.support.tokenizers import CORPUS, KINDS, TEMPLATES, small_tokenizer
from vlm.data.processor import Processor
from vlm.data.processor.tokenizer import load_tokenizer
from vlm.errors import InputError, RowError
from vlm.generate.schema import Schema

RECEIPT = {
    "type": "object",
    "properties": {
        "the shop": {"type": "string", "minLength": 3, "maxLength": 12},
        "paid": {"enum": ["by card", "<|eot|>", None]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["the shop", "paid", "items"],
    "additionalProperties": False,
    "$defs": {"item": {"anyOf": [{"type": "integer", "minimum": -3, "maximum": 250}, {"const": "a b"}]}},
}


def from_sentencepiece(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_prefix=folder / "pieces",
        vocab_size=400,
        hard_vocab_limit=False,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    return load_tokenizer(folder / "pieces.model")


@pytest.fixture(scope="module", params=[*KINDS, "bytes", "byte fallback", "sentencepiece", "metaspace decoder"])
def processor(request, tmp_path_factory):
    if request.param in KINDS:
        return Processor(small_tokenizer(request.param, TEMPLATES["llama3"]))
    if request.param == "bytes":
        return Processor(load_tokenizer("bytes"))
    if request.param == "metaspace decoder":
        tokenizer = small_tokenizer("unigram")
        tokenizer.backend_tokenizer.decoder = decoders.Metaspace()
        return Processor(tokenizer)
    options = {"model_type": "bpe", "byte_fallback": True} if request.param == "byte fallback" else {}
    return Processor(from_sentencepiece(tmp_path_factory.mktemp("pieces"), **options))


@pytest.fixture(scope="module")
def chat():
    return Processor(small_tokenizer("byte-level", TEMPLATES["llama3"]))


def written(schema, processor, scores):
    """The tokens of a model with these scores at each step, which must come to an end."""
    constraint, tokens = schema.constraint(), []
    for _ in range(2000):
        own = scores()
        token = int(np.where(constraint.allowed(len(own)).numpy(), own, -np.inf).argmax())
        if token in processor.stop_ids:
            return tokens
        constraint.advance(token)
        tokens.append(token)
    pytest.fail(f"no end after {processor.decode(tokens)!r:.200}")


def after(schema, processor, text):
    constraint = schema.constraint()
    for token in processor.encode_text([text])[0]:
        assert constraint.allowed(processor.vocab_size)[token], processor.decode([token])
        constraint.advance(token)
    return constraint


def test_whatever_a_model_prefers_its_answer_is_valid(processor):
    schema, rng, answers = Schema(RECEIPT, processor), np.random.default_rng(0), set()
    for _ in range(25):
        tokens = written(schema, processor, lambda: rng.random(processor.vocab_size + 37))  # a padded head
        assert max(tokens) < processor.vocab_size
        assert set(processor.encoder.control.values()).isdisjoint(tokens)
        jsonschema.validate(json.loads(text := processor.decode(tokens)), RECEIPT)
        answers.add(text)
    assert len(answers) == 25


def test_a_model_that_loves_whitespace_still_ends(processor):
    scores = np.array([processor.decode([40, index])[1:].isspace() for index in range(processor.vocab_size)], float)
    tokens = written(Schema({"const": {"a": [1]}}, processor), processor, lambda: scores)
    assert json.loads(processor.decode(tokens)) == {"a": [1]}


@pytest.mark.parametrize("style", [{}, {"indent": 4}, {"separators": (",", ":")}])
def test_a_model_may_write_json_as_it_was_taught_and_end_with_any_stop_token(chat, style):
    text = " " + json.dumps({"the shop": "Café 日本", "paid": None, "items": [7, "a b"]}, ensure_ascii=False, **style)
    schema = Schema(RECEIPT, chat)
    assert len(chat.stop_ids) == 2
    assert not after(schema, chat, text[:-1]).allowed(chat.vocab_size)[list(chat.stop_ids)].any()
    assert set(after(schema, chat, text).allowed(chat.vocab_size).nonzero()[:, 0].tolist()) == set(chat.stop_ids)


def test_a_head_may_be_smaller_than_the_tokenizer(chat):
    constraint = Schema({}, chat).constraint()
    assert constraint.allowed(300).tolist() == constraint.allowed(chat.vocab_size)[:300].tolist()


def test_an_answer_that_cannot_go_on_does_not_end():
    ascii_only = Processor(small_tokenizer("metaspace"))
    with pytest.raises(RowError, match="no token"):
        written(Schema({"const": "a日"}, ascii_only), ascii_only, lambda: np.zeros(ascii_only.vocab_size))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "text"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "array", "items": {"not": {}, "x-guidance": {"lenient": True}}}, "not"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "may overlap"),
        ({"type": "integer", "minimum": 5, "maximum": 3}, "minimum"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"enum": [2**53 + 1]}, "must be a string"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"shop": "Aldi", "total": 3.5}, "no JSON schema"),
        (["type"], "no JSON schema"),
        ({"const": {1, 2}}, "not JSON"),
    ],
)
def test_what_cannot_be_enforced_is_refused(chat, schema, cause):
    with pytest.raises(InputError, match=cause):
        Schema(schema, chat)


def test_a_reference_is_never_fetched(chat, tmp_path):
    (file := tmp_path / "other.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        for address in (f"http://127.0.0.1:{server.getsockname()[1]}/other.json", file.as_uri()):
            with pytest.raises(InputError, match="leads out of it"):
                Schema({"$ref": address}, chat)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_missing_extra_is_named(chat, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(InputError, match="pip install llguidance"):
        Schema({}, chat)

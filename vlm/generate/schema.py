"""Holds answers to a JSON schema, by llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from vlm.data.processor import Processor
from vlm.errors import InputError, RowError
from vlm.generate.generator import Constraint

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# A model that wants to write something else would otherwise escape into whitespace until its tokens run out.
_SPACE = r" |\r?\n[ \t]{0,32}"
# Many templates put a space before the answer. Forcing would fix the tokens of keys, which the model knows better.
_GRAMMAR = '%llguidance {{"no_forcing": true}}\nstart: /[ \\n]{{1,2}}/? value\nvalue: %json {}'
_KINDS = frozenset(("type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"))
_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_NO_TEXT = b"\xff"  # which UTF-8 never holds, and which begins a special token in llguidance

_vocabularies: WeakKeyDictionary[Processor, LLTokenizer] = WeakKeyDictionary()  # each takes up to a second


class Schema:
    """Compiled once, for any number of answers. Nothing is fetched: a `$ref` must lead into the schema itself."""

    def __init__(self, schema: Mapping[str, Any], processor: Processor) -> None:
        try:
            from llguidance import LLMatcher, LLParserLimits
        except ImportError:
            raise InputError("A JSON schema needs llguidance. Install it with: pip install llguidance") from None
        grammar = _GRAMMAR.format(_as_json(schema))
        if processor not in _vocabularies:
            _vocabularies[processor] = _vocabulary_of(processor)
        limits = LLParserLimits(verbose_errors=False)
        self._start = LLMatcher(_vocabularies[processor], grammar, log_level=0, limits=limits)
        self._start.compute_bitmask()  # which every answer begins with, and which shows some faults only now
        if self._start.is_error() or self._start.get_grammar_warnings():
            raise _unenforceable(_fault(self._start))

    def constraint(self) -> Constraint:
        return _Matcher(self._start.deep_copy())


class _Matcher:
    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def allowed(self, vocabulary: int) -> Tensor:
        bits = np.frombuffer(self._matcher.compute_bitmask(), dtype=np.uint8)
        allowed = np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)  # cut, or padded with zeros
        # A matcher that has failed allows the stop tokens, and the answer would pass for a valid one.
        if self._matcher.is_error():
            raise RowError(f"the answer cannot be held to the JSON schema: {_fault(self._matcher)}. Simplify it.")
        if not allowed.any() or (self._matcher.is_stopped() and not self._matcher.is_accepting()):
            raise RowError("the model has no token for what the JSON schema demands next. Change its keys or values.")
        return torch.from_numpy(allowed)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


def _as_json(schema: Mapping[str, Any]) -> str:
    if not isinstance(schema, Mapping) or (schema and _KINDS.isdisjoint(schema)):  # perhaps an example of an answer
        raise InputError(
            f"{schema!r:.80} is no JSON schema, or does not say what an answer is. Write one such as "
            '{"type": "object", "properties": {"total": {"type": "number"}}}.'
        )
    try:
        # This also replaces the schema's own options for llguidance, with which it could waive keywords.
        text = json.dumps({**schema, "x-guidance": {"whitespace_pattern": _SPACE}}, allow_nan=False)
        json.loads(text, object_hook=_refuse_approximated)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The JSON schema is not JSON: {error}. Correct it.") from None
    return text


def _refuse_approximated(part: dict[str, Any]) -> dict[str, Any]:
    """What llguidance takes without enforcing it: it counts a repeated key twice, and holds numbers as floats."""
    is_open = part.get("additionalProperties") is not False or "patternProperties" in part
    if is_open and isinstance(least := part.get("minProperties"), int | float) and least > 1:
        raise _unenforceable("minProperties above 1 needs additionalProperties: false, and no patternProperties")
    for value in (part.get("const"), *(part["enum"] if isinstance(part.get("enum"), list) else ())):
        if isinstance(value, int) and abs(value) > 2**53:
            raise _unenforceable(f"{value} is beyond 2^53, so it must be a string")
    return part


def _unenforceable(cause: str) -> InputError:
    return InputError(f"The JSON schema cannot be enforced: {cause}. Change or remove that part.")


def _fault(matcher: LLMatcher) -> str:
    message = matcher.get_error() or matcher.get_grammar_warnings()[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|(?s:\n\s*\d+ \|.*)", "", message)
    message = re.sub(r"are not supported\. Enable 'coerce_one_of'.*", "may overlap, and anyOf would do", message)
    message = re.sub(r"(?s)Resource '(.*?)' is not present.*", r"$ref leads out of it, to \1", message)
    return " ".join(message.replace("NoExtensionBias", "no token leads on").split())[:300]


def _vocabulary_of(processor: Processor) -> LLTokenizer:
    """llguidance's own reader knows only two kinds of tokenizer, and takes some tokens of markup for text."""
    from llguidance import LLTokenizer, TokenizerWrapper

    stops = list(processor.stop_ids)
    texts = bytes_of_tokens(processor)
    for index in (*processor.encoder.control.values(), *stops, processor.tokenizer.unk_token_id):
        texts.pop(index, None)
    size = max(processor.vocab_size, max(stops) + 1)
    tokens = [texts.get(index) or b"%b[%d]" % (_NO_TEXT, index) for index in range(size)]
    wrapper = TokenizerWrapper(SimpleNamespace(tokens=tokens, eos_token_id=stops[0], bos_token_id=None))
    return LLTokenizer(wrapper, eos_token=stops, slices=LLTokenizer.json_slices())


def bytes_of_tokens(processor: Processor) -> dict[int, bytes]:
    """What each token adds to a text, which may be a part of a character."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    backend = processor.tokenizer.backend_tokenizer
    decode = backend.decoder.decode if backend.decoder else " ".join
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    is_byte_level, has_fallback = decode(["Ã©"]) == "é", decode(["<0x41>"]) == "A"

    def bytes_of(piece: str) -> bytes:
        if is_byte_level and all(character in byte_of for character in piece):
            return bytes(map(byte_of.__getitem__, piece))
        if has_fallback and (byte := _BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return decode(["a", piece])[1:].encode()  # the first token of a text loses its space

    return {index: bytes_of(piece) for piece, index in backend.get_vocab().items()}

"""Talking to a model: one question, or a conversation whose answers come as they are written."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from vlm.batch import Example
from vlm.checkpoint import load_model
from vlm.console import warn_once
from vlm.data.conversation import Conversation, Turn
from vlm.data.formats import read_conversation
from vlm.data.images import AnyImage, load_image
from vlm.data.processor import Processor
from vlm.errors import InputError
from vlm.generate import GREEDY, Sampling, stream
from vlm.model import Model

MAX_NEW_TOKENS = 256


def chat(
    model: str | Path,
    prompt: str,
    images: AnyImage | Sequence[AnyImage] = (),
    *,
    system: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    sampling: Sampling = GREEDY,
    special_tokens: Sequence[str] = (),
    precision: str = "auto",
    max_tiles: int | None = None,
) -> str:
    """A model's answer to one prompt. A model with no chat template continues the prompt instead.

    Images go where the prompt says `<image>`, or else in front. `special_tokens` are read as tokens in the prompt
    and shown in the answer. For several turns, or to load a model only once, use `Dialogue`.
    """
    question = user_turn(prompt, [images] if isinstance(images, AnyImage) else images)
    loaded = load_model(model, precision, max_tiles=max_tiles)
    return Dialogue(*loaded, system, max_new_tokens, sampling, special_tokens).ask(question)


def user_turn(text: str, images: Sequence[AnyImage] = ()) -> Turn:
    """Text and images, placed as they would be in a training row. An image that cannot be read is refused here."""
    if not images:
        return Turn("user", (text,))
    if (places := text.count("<image>")) not in (0, len(images)):
        raise InputError(
            f"Images given: {len(images)}; <image> in the prompt: {places}. Write it once for each, or not at all."
        )
    content = text if text.strip() else "<image>" * len(images)
    row = {"messages": [{"role": "user", "content": content}], "images": [_snapshot(image) for image in images]}
    return read_conversation(row, Path(), need_answer=False).turns[0]


@dataclass
class Dialogue:
    """A conversation with a loaded model. One without a chat template has no history: it continues each text."""

    model: Model
    processor: Processor
    system: str | None = None
    max_new_tokens: int = MAX_NEW_TOKENS
    sampling: Sampling = GREEDY
    special_tokens: Sequence[str] = ()
    history: list[Turn] = field(default_factory=list)
    was_cut: bool = field(default=False, init=False)
    """Whether the last answer ran into `max_new_tokens`."""

    def ask(self, question: str | Turn) -> str:
        """The whole answer."""
        answer = ""
        for draft in self._drafts(question):
            answer = draft
        return answer

    def stream(self, question: str | Turn) -> Iterator[str]:
        """The answer piece by piece. If it is not read to its end, the history stays as it was."""
        shown = draft = ""
        for draft in self._drafts(question):
            whole = draft.rstrip("\N{REPLACEMENT CHARACTER}")  # the rest of a character may be in the next token
            if len(whole) > len(shown):
                yield whole[len(shown) :]
                shown = whole
        if len(draft) > len(shown):
            yield draft[len(shown) :]

    def _drafts(self, question: str | Turn) -> Iterator[str]:
        """The answer so far, after each token."""
        if isinstance(question, str):
            question = user_turn(question)
        prompt, is_chat = self._prompt(question), self.processor.has_chat_template
        # A decoder may drop the space that starts a text, but a continuation needs it.
        before = [] if is_chat else self.processor.encode_text(["a"])[0]
        known = len(self.processor.decode(before))
        answer, ids = "", []
        for _, token in stream(
            self.model, self.processor, [prompt], max_new_tokens=self.max_new_tokens, sampling=self.sampling
        ):
            ids.append(token)
            answer = self.processor.decode(before + ids, keep=self.special_tokens)[known:]
            answer = answer.strip() if is_chat else answer
            yield answer
        if is_chat:
            self.history += [question, Turn("assistant", (answer,))]
        self.was_cut = len(ids) == self.max_new_tokens

    def _prompt(self, question: Turn) -> Example:
        if not self.processor.has_chat_template:
            if self.system:
                warn_once("This model has no chat template, so the system prompt is not used.")
            return self.processor.continuation(question, special_tokens=self.special_tokens)
        if all(isinstance(part, str) and not part.strip() for part in question.parts):
            raise InputError("The prompt is empty. Ask something.")
        system = [Turn("system", (self.system,))] if self.system else []
        turns = (*system, *self.history, question)
        return self.processor.prompt(Conversation(turns), special_tokens=self.special_tokens)


def _snapshot(image: AnyImage) -> bytes:
    """The picture as it is now, since every later turn looks at it again and its file may have changed by then."""
    load_image(image).save(file := io.BytesIO(), "BMP")
    return file.getvalue()

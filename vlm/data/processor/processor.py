"""The one object that turns conversations, text and images into a model's inputs."""

from __future__ import annotations

import copy
import hashlib
from bisect import bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
from PIL import Image

from vlm.batch import Clip, Example, ImageSource, Unsized
from vlm.data.boxes.geometry import Corners, Frame, outlined
from vlm.data.boxes.notation import PLAIN, answer_in_pixels, filled
from vlm.data.conversation import Conversation, Turn
from vlm.data.images import AnyImage, model_image
from vlm.data.processor.content import Meant, content_tokens
from vlm.data.processor.encoder import CUT, SEAM, Encoder
from vlm.data.processor.jinja import (
    BYTE_TEMPLATE,
    accepting_images,
    default_template,
    with_fixed_date,
)
from vlm.data.processor.learned import Learned
from vlm.data.processor.media import MediaProcessor, TileProcessor
from vlm.data.processor.messages import with_reasoning
from vlm.data.processor.template import ChatTemplate
from vlm.data.processor.thinking import defaulting_to
from vlm.data.processor.tokenized import Tokenized
from vlm.data.processor.tokenizer import start_ids
from vlm.data.video import frames_of
from vlm.errors import InputError, RowError

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import ProcessorMixin, TokenizersBackend

Source = TypeVar("Source", bound=ImageSource)


class Processor:
    """Gives the ids and pixels of the stock processor that `save` writes. Thread-safe and picklable."""

    def __init__(
        self,
        stock: ProcessorMixin | TokenizersBackend,
        media: MediaProcessor | None = None,
        stops: tuple[int, ...] = (),
        learned: Learned | None = None,
    ) -> None:
        """`stock` is a bare tokenizer for a text-only model. `stops` also end an answer."""
        self.stock, self.media, self._stops = stock, media, stops
        self.learned = learned or Learned()
        self._meant, self._skipped = cache(self._find_meant), cache(self._find_skipped)
        self._compiled = cache(self._compile)
        self._image_token = self.media.image_token if self.media else None
        self._video_token = self.media.video_token if self.media else None
        self._own_template = template_of(stock)
        self.tokenizer: TokenizersBackend = stock.tokenizer if self.media else stock
        self._bos: str | None = self.tokenizer.bos_token  # which is slow to ask for
        self.eos_id: int = self.tokenizer.eos_token_id
        self.start_ids = start_ids(self.tokenizer)
        """What the tokenizer puts before a plain text: its BOS, or nothing."""
        self.encoder = Encoder(self.tokenizer, self._own_template or "")
        self.image_token_id = self.encoder.control[self._image_token] if self._image_token else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.stock, self.media, self._stops, self.learned)

    def save(self, folder: str | Path) -> None:
        """Writes what AutoProcessor, or for a text-only model AutoTokenizer, loads."""
        self.stock.save_pretrained(folder)
        self.learned.write(Path(folder))

    def with_learned(self, **changes: Any) -> Processor:
        learned = replace(self.learned, **changes)
        return self if learned == self.learned else Processor(self.stock, self.media, self._stops, learned)

    def with_media(self, media: MediaProcessor) -> Processor:
        return Processor(self.stock, media, self._stops, self.learned)

    def for_training(self, text: bool, new: bool = False) -> Processor:
        """The processor to save with a model that trains on plain text, or else on conversations.

        Conversations leave the template that they were written in, with its switch for thinking set. A model that
        has seen only text has none: one that is `new`, with random weights, or that has the byte tokenizer.
        """
        if text:
            template = None if new or self._own_template == BYTE_TEMPLATE else self._own_template
        else:
            template = self._training_source
            if self.learned.thinking is not None:
                template = defaulting_to(self.learned.thinking, template, self.tokenizer.special_tokens_map)
        if template == self._own_template:
            return self
        stock = copy.deepcopy(self.stock)
        stock.chat_template = {**stock.chat_template, "default": template} if template and self._for_tools else template
        if self.media:
            stock.tokenizer.chat_template = template
        return Processor(stock, self.media, self._stops, self.learned)

    @property
    def has_chat_template(self) -> bool:
        return self._own_template is not None

    @cached_property
    def forbids_reasoning(self) -> bool:
        """Whether the template has a switch for thinking, which is off."""
        return self.learned.thinking is False and self._training_template.has_switch

    @cached_property
    def vocab_size(self) -> int:
        return max(self.tokenizer.get_vocab().values()) + 1

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer, the end of a turn first."""
        ends = [self._template.end_token, self._tool_template.call_end_token] if self.has_chat_template else []
        return tuple(dict.fromkeys([*self.tokenizer.convert_tokens_to_ids(ends), self.eos_id, *self._stops]))

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the ids or the pixels of training would."""
        parts = [self.tokenizer.backend_tokenizer.to_str(), self.eos_id, self._training_source, self.learned]
        parts += [self._for_tools, self.media and self.media.fingerprint]
        return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()

    def encode(
        self,
        conversation: Conversation,
        max_length: int | None,
        *,
        template: Literal["chat", "plain"] = "chat",
        special_tokens: Collection[str] = (),
    ) -> Example:
        """A training row, which ends with the last supervised answer that fits in `max_length`."""
        return self.tokenize(conversation, max_length, template == "plain", special_tokens).example()

    def tokenize(
        self, conversation: Conversation, max_length: int | None, plain: bool, special_tokens: Collection[str]
    ) -> Tokenized:
        """`encode`, short of its arrays."""
        self._check(conversation)
        conversation, special_tokens = self._with_boxes(conversation, special_tokens)
        turns, meant = conversation.turns, self._meant(tuple(special_tokens))
        answers = [index for index, turn in enumerate(turns) if turn.role == "assistant"]
        taught = [number for number, index in enumerate(answers) if turns[index].supervised]
        if not taught:
            raise RowError("no answer to learn from. Add an assistant turn, or give one a weight.")
        while True:
            # A shortened row is written anew, since templates treat the last round in ways of their own.
            stop = answers[taught[-1]] + 1
            shortened = conversation if stop == len(turns) else Conversation(turns[:stop], conversation.tools)
            text = self._caption(shortened, meant) if plain else self._row(shortened, meant)
            row, cuts = self._assemble(text, shortened.turns, plain)
            row.spans = [(cuts[2 * at] or 1, cuts[2 * at + 1] or 1) for at in taught]
            if max_length is None or row.length <= max_length:
                break
            if len(taught) == 1:
                share = f", {row.image_tokens} of them for images" if row.image_tokens else ""
                raise RowError(
                    f"needs {row.length} tokens up to the end of its first answer{share}, but data.max_length is "
                    f"{max_length}. Raise data.max_length or shorten the row."
                )
            del taught[max(1, min(len(taught) - 1, bisect_right([end for _, end in row.spans], max_length))) :]
        if row.length < 2:
            raise RowError("no answer to learn from: it is empty, and nothing comes before it. Remove the row.")
        return row

    def spells_any(self, conversation: Conversation) -> bool:
        return bool(self.encoder.spelled("\n".join([turn.text for turn in conversation.turns])))

    def spelled_tokens(self, conversation: Conversation, special_tokens: Collection[str] = ()) -> list[str]:
        """The tokens that supervised answers spell, and that are learned as text unless `special_tokens` lists them."""
        meant = self._meant(tuple(special_tokens))
        answers = (turn.text for turn in conversation.turns if turn.role == "assistant" and turn.supervised)
        spelled = dict.fromkeys(
            token for text in answers for token in self.encoder.spelled(text, meant.in_answer(text))
        )
        return [token for token in spelled if token != self._image_token]

    def spells_unlisted(self, conversation: Conversation, special_tokens: Collection[str]) -> bool:
        """Whether it has a token that is one without being among `special_tokens`."""
        meant = self._meant(tuple(special_tokens))
        return any(
            token in (meant.in_answer(turn.text) if turn.role == "assistant" else meant.anywhere)
            for turn in conversation.turns
            for token in self.encoder.spelled(turn.text, special_tokens)
        )

    def prompt(self, conversation: Conversation, *, special_tokens: Collection[str] = (), own: bool = False) -> Example:
        """The turns and the cue for the next answer: a prefix of the training row that holds that answer.

        Where the answers are the model's `own`, their text has its calls with their tokens.
        """
        return self.tokenize_prompt(conversation, special_tokens, own).example()

    def tokenize_prompt(
        self, conversation: Conversation, special_tokens: Collection[str], own: bool = False
    ) -> Tokenized:
        self._check(conversation)
        conversation, special_tokens = self._with_boxes(conversation, special_tokens)
        template = self._tool_template if conversation.tools else self._template
        text = template.prompt(conversation, self._meant(tuple(special_tokens), own))
        return self._assemble(text, conversation.turns)[0]

    def written(self, answer: Turn, tools: tuple[str, ...]) -> str:
        """An answer with calls as the model would write it, without reasoning."""
        alone = Conversation((Turn("user", ("?",)), replace(answer, reasoning="")), tools)
        text = (self._tool_template if tools else self._template).row(alone, self._meant(())).split(CUT)[1]
        return self.decode(self.encoder.encode(text)[0][:-1]).strip()

    def filled(self, conversation: Conversation) -> Conversation:
        """With its objects written out, as this model writes them."""
        if conversation.objects is None:
            return conversation
        return filled(conversation, self.media.notation if self.media else PLAIN, self._frame)

    def in_pixels(self, answer: str, asked: Conversation) -> str:
        """The model's answer to a conversation with objects, with its boxes in the pixels of the original images."""
        if asked.objects is None or self.media is None:
            return answer
        return answer_in_pixels(answer, asked, self.media.notation, self._frame)

    def continuation(self, turn: Turn, *, special_tokens: Collection[str] = ()) -> Example:
        """Text and images with no template around them, for the model to continue."""
        self._check(Conversation((turn,)))
        meant = self._meant(tuple(special_tokens)).anywhere
        parts = [
            self.encoder.protect(part, meant) if isinstance(part, str) else self._token_of(part) for part in turn.parts
        ]
        row, _ = self._assemble(SEAM.join(filter(None, parts)), [turn], plain=True)
        # An empty text follows what comes before a document in training.
        return (row if row.length else Tokenized([self.eos_id])).example()

    def encode_text(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of plain texts, with no token before or after them."""
        return self.encoder.encode_plain(texts)

    def decode(self, ids: Sequence[int] | np.ndarray, skip_special: bool = True, keep: Collection[str] = ()) -> str:
        """The tokens of content and of calls, those that the model has learned and those in `keep` are not skipped."""
        skipped = self._skipped(tuple(keep)) if skip_special else ()
        return self.tokenizer.decode([int(index) for index in ids if index not in skipped], skip_special_tokens=False)

    @property
    def placeholder_ids(self) -> set[int]:
        """Of the tokens that stand for an image, a clip or a sound, or that open one."""
        names = ("image_token", "video_token", "audio_token", "boi_token", "vision_start_token")
        tokens = [str(token) for name in names if (token := getattr(self.stock, name, None))]
        return {self.encoder.control[token] for token in tokens if token in self.encoder.control}

    def id_fault(self, token_id: int, vocabulary: int) -> str | None:
        """Why a model with so many embeddings cannot take this id. Tokens that nobody uses may lie beyond them."""
        if token_id < vocabulary:
            return None
        token = self.tokenizer.convert_ids_to_tokens(token_id)
        return (
            f"token id {token_id} ({token!r}) is beyond the model's vocabulary of {vocabulary}. Choose a tokenizer "
            f"that fits, or set model.language.vocab_size={self.vocab_size}, the size of this one."
        )

    def sampled(self, source: Source) -> Source:
        """A clip with this model's settings."""
        if not isinstance(source, Clip):
            return source
        fps, max_frames = self.learned.video or (source.fps, source.max_frames)
        return replace(source, fps=fps, max_frames=max_frames, bit_depth=self.learned.bit_depth or source.bit_depth)

    def pixels(self, source: AnyImage) -> Tensor:
        """(tiles, 3, size, size) uint8. The tower normalises them."""
        assert isinstance(self.media, TileProcessor), "no other has tiles"
        if isinstance(source, Clip):
            return self.media.clip_pixels(frames_of(self.sampled(source)))
        return self.media.pixels(model_image(source, self.learned.bit_depth))

    def pixels_for_gpu(self, source: ImageSource) -> Tensor | Unsized:
        """Its resizing may round a pixel the other way, which is nothing beside the rounding of 16 bits."""
        assert isinstance(self.media, TileProcessor), "no other has tiles"
        if isinstance(source, Clip):
            return self.pixels(source)
        return self.media.for_gpu(model_image(source, self.learned.bit_depth))

    def preview(self, source: AnyImage, boxes: Sequence[Corners] = ()) -> list[Image.Image]:
        """What the tower sees, with the outlines of `boxes`, which are in fractions of the image."""
        assert self.media is not None, "a text-only model has no images"
        if isinstance(source, Clip):
            return [*map(Image.fromarray, frames_of(self.sampled(source)))]
        image = model_image(source, self.learned.bit_depth)
        return self.media.preview(outlined(image, boxes) if boxes else image)

    @cached_property
    def _training_source(self) -> str:
        if self._own_template is not None:
            return with_fixed_date(self._own_template)
        template = default_template(bool(self.start_ids))
        return accepting_images(template, self._image_token) if self._image_token else template

    @cached_property
    def _training_template(self) -> ChatTemplate:
        return self._compiled(self._training_source)

    @cached_property
    def _template(self) -> ChatTemplate:
        return self._compiled(self._own_template or self._training_source)

    @cached_property
    def _for_tools(self) -> str | None:
        """A model with several named templates may have one for conversations with tools."""
        templates = self.stock.chat_template
        return templates.get("tool_use") if isinstance(templates, dict) and not self.media else None

    @cached_property
    def _tool_template(self) -> ChatTemplate:
        return self._compiled(with_fixed_date(self._for_tools)) if self._for_tools else self._template

    def _compile(self, source: str) -> ChatTemplate:
        tokens, stops = self.tokenizer.special_tokens_map, self.tokenizer.convert_ids_to_tokens(list(self._stops))
        stops = [token for token in stops if token in self.encoder.control]
        return ChatTemplate(
            source, self.encoder, tokens, self._image_token, stops, self.learned.thinking, self._video_token
        )

    @cached_property
    def _markup(self) -> frozenset[str]:
        with suppress(InputError):  # a broken template does not keep a model from continuing text
            return self._tool_template.markup if self.has_chat_template else frozenset()
        return frozenset()

    @cached_property
    def _content_tokens(self) -> frozenset[str]:
        named = [getattr(self.tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk")]
        formal = [*named, *self.tokenizer.convert_ids_to_tokens(list(self._stops)), self._image_token]
        return content_tokens(self.encoder.control, formal, self._own_template or "")

    def _find_meant(self, special_tokens: tuple[str, ...], markup: bool = False) -> Meant:
        if self._image_token in special_tokens:
            raise InputError(f"data.special_tokens cannot hold {self._image_token}, which only an image may fill.")
        anywhere = frozenset([*special_tokens, *self.learned.special_tokens])
        content = self._content_tokens if self.learned.content_tokens else frozenset()
        return Meant(anywhere, content | (self._markup - self._content_tokens) if markup else content)

    def _find_skipped(self, keep: tuple[str, ...]) -> frozenset[int]:
        kept = {*keep, *self.learned.special_tokens, *self._content_tokens, *self._markup}
        return frozenset(index for token, index in self.encoder.special.items() if token not in kept)

    @cached_property
    def _box_tokens(self) -> tuple[str, ...]:
        return tuple(filter(self.media.notation.tokens.fullmatch, self.encoder.control)) if self.media else ()

    def _with_boxes(self, conversation: Conversation, tokens: Collection[str]) -> tuple[Conversation, Collection[str]]:
        """Where there are objects, the notation's tokens are tokens in questions too."""
        if conversation.objects is None:
            return conversation, tokens
        return self.filled(conversation), (*tokens, *self._box_tokens)

    def _frame(self, source: ImageSource) -> Frame:
        assert self.media is not None, "a text-only model has no images"
        return self.media.frame(source, self.encoder)

    def _check(self, conversation: Conversation) -> None:
        for role in {turn.role for turn in conversation.turns for part in turn.parts if not isinstance(part, str)}:
            if self.media is None:
                raise RowError("there is an image, but the model reads only text. Use a model with a vision tower.")
            if role == "assistant":
                raise RowError("an answer holds an image, which the model cannot write. Move it to a user's turn.")
        if self.media and any(isinstance(part, Clip) for turn in conversation.turns for part in turn.parts):
            self.media.require_video()

    def _token_of(self, source: ImageSource) -> str:
        return (self._video_token if isinstance(source, Clip) else self._image_token) or ""

    def _row(self, conversation: Conversation, meant: Meant) -> str:
        template = self._tool_template if conversation.tools and self._for_tools else self._training_template
        return template.row(conversation, meant)

    def _caption(self, conversation: Conversation, meant: Meant) -> str:
        """The images and the answers alone, marked as a template's row is."""
        end, turns = self.tokenizer.eos_token, conversation.turns
        if conversation.tools or conversation.has_calls:
            raise RowError("tools and calls need a chat template. Set data.template=chat, or remove them.")
        return "".join(
            CUT + with_reasoning(turn, self.encoder, meant) + SEAM + end + CUT
            if turn.role == "assistant"
            else "".join(self._token_of(part) for part in turn.parts if not isinstance(part, str))
            for turn in turns
        )

    def _assemble(self, text: str, turns: Sequence[Turn], plain: bool = False) -> tuple[Tokenized, list[int]]:
        """A marked text with its images, and the positions of its cuts."""
        if self.media is None:  # a bare tokenizer leaves BOS to the template
            start, (tokens, cuts) = self.start_ids if plain else [], self.encoder.encode(text)
            return Tokenized(start + tokens), [len(start) + cut for cut in cuts]
        sources = [self.sampled(part) for turn in turns for part in turn.parts if not isinstance(part, str)]
        return self.media.tokenize(text, sources, self.encoder, plain or not (self._bos and text.startswith(self._bos)))


def template_of(stock: ProcessorMixin | TokenizersBackend) -> str | None:
    """Of several named templates, the one for plain conversations."""
    template = stock.chat_template
    return (template.get("default") if isinstance(template, dict) else template) or None

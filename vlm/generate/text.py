"""An answer's text, piece by piece."""

from collections.abc import Collection

from vlm.data.processor import Processor


class TextStream:
    """The pieces add up to what decoding all tokens at once gives. Special tokens in `keep` are shown."""

    def __init__(self, processor: Processor, keep: Collection[str] = ()) -> None:
        self._processor, self._keep = processor, keep
        # A decoder may drop the space that starts a text, but a continuation needs it.
        lead = [] if processor.has_chat_template else processor.encode_text(["a"])[0]
        self._shown, self._held = list(lead), list[int]()  # the last piece's tokens, and those since

    def add(self, token: int) -> str:
        """Empty while a character is incomplete, since the rest of it may be in the next token."""
        self._held.append(token)
        piece = self._held_text()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._shown, self._held = self._held, []
        return piece

    def finish(self) -> str:
        return self._held_text()

    def _held_text(self) -> str:
        shown, whole = (self._processor.decode(ids, keep=self._keep) for ids in (self._shown, self._shown + self._held))
        return whole[len(shown) :]

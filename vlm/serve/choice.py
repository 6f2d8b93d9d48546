"""One answer, from its tokens to what a client is sent."""

import math
import secrets
from collections.abc import Sequence
from typing import Any

from vlm.generate.generator import Event
from vlm.generate.text import TextStream
from vlm.serve.boxes import boxes_in
from vlm.serve.calls import OPENING, split_calls
from vlm.serve.job import Job

Json = dict[str, Any]

IMPOSSIBLE = -9999.0  # as OpenAI writes it, since JSON has no infinity


class Choice:
    """Text is sent only once nothing can take it back: neither a stop string, nor a call, nor the end of the answer."""

    def __init__(self, job: Job, index: int) -> None:
        self._job, self._index, processor = job, index, job.served.processor
        # As in `vlm chat`, an answer has no space around it, and a continued text keeps its own.
        self._strips = processor.has_chat_template
        self._stream = TextStream(processor)
        self._sent = self._held = ""
        self._calls: list[Json] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = self.tokens = 0
        self.finish_reason: str | None = None

    def add(self, event: Event) -> None:
        if event.token is not None:
            self.tokens += 1
            self._held += self._stream.add(event.token)
            if self._job.chat.logprobs:
                likeliest = [self._scored(*each) for each in event.alternatives]
                self._logprobs.append(self._scored(event.token, event.log_probability) | {"top_logprobs": likeliest})
        if event.end:
            self._held += self._stream.finish()
        if self._strips and not self._sent:
            self._held = self._held.lstrip()
        if (stop := _first_of(self._job.chat.stop, self._held)) is not None:
            self._finish(self._held[:stop], "stop")
        elif event.end:
            self._finish(self._held.rstrip() if self._strips else self._held, event.end)

    def delta(self) -> Json | None:
        """What is new and certain, if anything is."""
        certain = len(self._held) if self.finish_reason else self._certain()
        if not (certain or self.finish_reason):
            return None
        text, self._held = self._held[:certain], self._held[certain:]
        logprobs, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        self._sent += text
        delta: Json = {"content": text} if text else {}
        if self._calls:
            delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(self._calls)]
        return self._entry(logprobs) | {"delta": delta}

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": self._sent + self._held, "refusal": None}
        if self._calls:
            message |= {"content": message["content"] or None, "tool_calls": self._calls}
        return self._entry(self._logprobs) | {"message": message}

    def _entry(self, logprobs: list[Json]) -> Json:
        job = self._job
        entry: Json = {"index": self._index, "finish_reason": self.finish_reason}
        if job.chat.boxes and self.finish_reason:
            entry["boxes"] = boxes_in(self._sent + self._held, job.conversation, job.served.processor)
        return entry | {"logprobs": {"content": logprobs, "refusal": None} if job.chat.logprobs else None}

    def _certain(self) -> int:
        """How much of the held text. From a call on, all waits for the end."""
        marks = [*self._job.chat.stop, *([OPENING] if self._job.conversation.tools else [])]
        end = min(_possible_start(mark, self._held) for mark in marks) if marks else len(self._held)
        return len(self._held[:end].rstrip()) if self._strips else end

    def _finish(self, text: str, reason: str) -> None:
        self._held, self.finish_reason = text, reason
        if not (tools := self._job.conversation.tools):
            return
        rest, calls = split_calls(text, tools)
        for call in calls if self._job.chat.parallel_tool_calls else calls[:1]:
            function = {"name": call.name, "arguments": call.arguments}
            self._calls.append({"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function})
        if calls:
            self._held, self.finish_reason = rest.rstrip(), "tool_calls" if reason == "stop" else reason

    def _scored(self, token: int, log_probability: float) -> Json:
        content = self._job.served.token_bytes.get(token, b"")
        logprob = log_probability if math.isfinite(log_probability) else IMPOSSIBLE
        return {"token": content.decode(errors="replace"), "logprob": logprob, "bytes": list(content)}


def _first_of(marks: Sequence[str], text: str) -> int | None:
    return min((start for mark in marks if (start := text.find(mark)) >= 0), default=None)


def _possible_start(mark: str, text: str) -> int:
    """Where the mark is, or may turn out to be once the text goes on. Else the text's length."""
    if (start := text.find(mark)) >= 0:
        return start
    return next(at for at in range(max(len(text) - len(mark), 0), len(text) + 1) if mark.startswith(text[at:]))

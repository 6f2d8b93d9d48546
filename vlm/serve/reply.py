"""Sends a job's answers: whole, or as server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator

from starlette.types import Send

from vlm.generate.generator import Event
from vlm.serve.choice import Choice, Json
from vlm.serve.errors import as_api_error
from vlm.serve.job import Job
from vlm.serve.worker import Worker


class Reply:
    def __init__(self, job: Job, worker: Worker, send: Send) -> None:
        self._job, self._worker, self._send = job, worker, send
        self._choices = {request: Choice(job, index) for index, request in enumerate(job.requests)}
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": job.served.name}

    async def send(self) -> None:
        """Raises only while nothing has been sent."""
        with self._worker.answering(self._job.served, self._job.requests) as events:
            await (self._stream if self._job.chat.stream else self._whole)(self._advancing(events))

    async def _advancing(self, events: asyncio.Queue[Event]) -> AsyncIterator[Json | None]:
        """After each token, what its choice has to add."""
        while not all(choice.finish_reason for choice in self._choices.values()):
            event = await events.get()
            if (choice := self._choices[event.request]).finish_reason:
                continue
            if event.error is not None:
                raise event.error
            choice.add(event)
            if choice.finish_reason and not event.end:
                self._worker.cancel(self._job.served, [event.request])
            yield choice.delta()

    async def _whole(self, deltas: AsyncIterator[Json | None]) -> None:
        async for _ in deltas:
            pass
        choices = [choice.whole() for choice in self._choices.values()]
        body = json.dumps(self._head | {"object": "chat.completion", "choices": choices, "usage": self._usage()})
        await self._start("application/json", (b"content-length", b"%d" % len(body)))
        await self._write(body, is_last=True)

    async def _stream(self, deltas: AsyncIterator[Json | None]) -> None:
        first = await anext(deltas)  # so that an image that cannot be decoded still gets its status
        await self._start("text/event-stream; charset=utf-8", (b"x-accel-buffering", b"no"))
        try:
            for index in range(len(self._choices)):
                delta = {"role": "assistant", "content": ""}
                await self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            await self._chunk(first)
            async for each in deltas:
                await self._chunk(each)
            if self._job.chat.stream_options.include_usage:
                await self._event({"choices": [], "usage": self._usage()})
            await self._write("data: [DONE]\n\n", is_last=True)
        except Exception as error:
            await self._write(f"data: {json.dumps(as_api_error(error).body)}\n\n", is_last=True)

    def _usage(self) -> Json:
        prompt, written = len(self._job.requests[0].prompt), sum(each.tokens for each in self._choices.values())
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    async def _chunk(self, choice: Json | None) -> None:
        if choice is not None:
            usage = {"usage": None} if self._job.chat.stream_options.include_usage else {}
            await self._event({"choices": [choice]} | usage)

    async def _event(self, values: Json) -> None:
        await self._write(f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk'} | values)}\n\n")

    async def _start(self, kind: str, *headers: tuple[bytes, bytes]) -> None:
        await self._send(
            {"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind.encode()), *headers]}
        )

    async def _write(self, text: str, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

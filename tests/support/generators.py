"""Asking a model for tokens, and a model that says what it is told to."""

import math
from contextlib import closing

from vlm.evaluate import answering
from vlm.generate.engine import events, new_generator
from vlm.generate.generator import Event, Request
from vlm.generate.sampling import GREEDY


def generate(model, processor, prompts, *, max_new_tokens, sampling=GREEDY):
    """Each prompt's continuation, without the token that ended it."""
    answers = {Request(prompt, max_new_tokens, sampling): [] for prompt in prompts}
    with closing(new_generator(model, processor, batch_size=len(prompts))) as generator:
        for request in answers:
            generator.submit(request)
        for event in events(generator):
            if event.token is not None:
                answers[event.request].append(event.token)
    return list(answers.values())


class Scripted:
    """A generator whose answers are `script(processor, prompt)`, a list of tokens."""

    runs_ahead = False

    def __init__(self, processor, script, chance):
        self.processor, self.script, self.chance, self.events = processor, script, chance, {}

    def submit(self, request):
        tokens, limit = list(self.script(self.processor, request.prompt)), request.max_new_tokens
        events = [Event(request, token, None, math.log(self.chance)) for token in tokens[:limit]]
        end = Event(request, None, "stop") if len(tokens) < limit else events.pop()._replace(end="length")
        self.events[request] = [end, *reversed(events)]

    def step(self):
        events = [left.pop() for left in self.events.values()]
        self.events = {request: left for request, left in self.events.items() if left}
        return events

    def cancel(self, request):
        self.events.pop(request, None)

    def __len__(self):
        return len(self.events)

    def close(self):
        self.events = {}


def answer_by(monkeypatch, script, chance=0.9):
    """Makes evaluation answer with a text, or with the tokens of `script(processor, prompt)`."""
    tokens = (lambda processor, _: processor.encode_text([script])[0]) if isinstance(script, str) else script
    monkeypatch.setattr(answering, "new_generator", lambda _, processor, **__: Scripted(processor, tokens, chance))

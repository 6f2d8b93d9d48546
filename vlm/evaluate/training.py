"""Evaluation during training."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from vlm.config.recipe import DataSection, EvalSection
from vlm.errors import InputError
from vlm.evaluate.columns import Reading
from vlm.evaluate.metrics import find_metric
from vlm.evaluate.questions import read_questions
from vlm.evaluate.result import report_problems
from vlm.evaluate.scoring import judge, rehearse

if TYPE_CHECKING:
    from vlm.data.processor import Processor
    from vlm.model import Model


def scorer_for_training(section: EvalSection, data: DataSection) -> Callable[[Model, Processor], float]:
    """Checks the questions now. The function gives the score that `vlm eval` would, for a model on one device."""
    from vlm.evaluate.answering import Decoding, answer

    find_metric(section.metric)
    reading = Reading(section.images, encoding=data.encoding, delimiter=data.delimiter, sheet=data.sheet)
    questions, problems = read_questions(section.questions, reading, section.answers, section.limit, section.suffix)
    records = [question.record for question in questions]
    if not any(record.answers for record in records):
        raise InputError(f"eval.questions: {section.questions} has no reference answers, so no model can score best.")
    rehearsal = rehearse(records, section.metric)
    report_problems(problems + rehearsal.problems)
    known = set(rehearsal.problems)
    decoding = Decoding(section.max_new_tokens, tuple(data.special_tokens))
    conversations = {str(index): each.conversation for index, each in enumerate(questions) if not each.record.error}

    def score(model: Model, processor: Processor) -> float:
        answered = list(records)
        for batch in answer(model.eval(), processor, conversations, decoding):
            for key, (text, _, error) in batch.items():
                answered[int(key)] = replace(records[int(key)], prediction=text, error=error)
        judged = judge(answered, section.metric)
        report_problems([problem for problem in judged.problems if problem not in known])
        return judged.figures()["score"]

    return score

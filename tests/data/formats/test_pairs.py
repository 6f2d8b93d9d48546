import csv
import json

import pytest
from PIL import Image

from vlm.data.formats import Reader
from vlm.data.formats.conventions import Inferences
from vlm.data.formats.pairs import rejected_keys
from vlm.data.rows import open_rows
from vlm.errors import ColumnError, RowError
from vlm.recipe.schema import Columns, Source


def turn(role, text):
    return {"role": role, "content": text}


def in_parts(role, text, *more):
    return turn(role, [*more, {"type": "text", "text": text}])


ASKED, GOOD, BAD = turn("user", "<image>Which?"), turn("assistant", "This"), turn("assistant", "That")
FORMS = {
    "RLAIF-V": {"image": "a.png", "question": "Which?", "chosen": "This", "rejected": "That", "idx": "7"},
    "TRL": {
        "images": ["a.png"],
        "prompt": [in_parts("user", "Which?", {"type": "image"})],
        "chosen": [in_parts("assistant", "This")],
        "rejected": [in_parts("assistant", "That")],
    },
    "TRL with no prompt": {"images": ["a.png"], "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
    "UltraFeedback": {
        "image": "a.png",
        "prompt": "Which?",
        "chosen": [ASKED, GOOD],
        "rejected": [ASKED, BAD],
        "messages": [ASKED, GOOD],
        "score_chosen": 8.0,
    },
    "LLaMA-Factory": {
        "images": ["a.png"],
        "conversations": [{"from": "human", "value": "<image>Which?"}],
        "chosen": {"from": "gpt", "value": "This"},
        "rejected": {"from": "gpt", "value": "That"},
    },
    "Alpaca": {"images": ["a.png"], "instruction": "Which?", "input": "", "chosen": "This", "rejected": "That"},
    "the kind first": {"image": "a.png", "query": "Which?", "response_chosen": "This", "response_rejected": "That"},
    "ms-swift": {"images": ["a.png"], "messages": [ASKED, GOOD], "rejected_response": "That"},
    "ms-swift with turns": {"images": ["a.png"], "messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
    "ms-swift with a query": {"images": ["a.png"], "query": "Which?", "response": "This", "rejected_response": "That"},
}


def read(folder, row, suffix=".jsonl"):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (8, 8)).save(folder / name)
    with (path := folder / f"rows{suffix}").open("w", newline="") as file:
        cells = [each if isinstance(each, str) else json.dumps(each) for each in row.values()]
        csv.writer(file).writerows([row, cells]) if suffix == ".csv" else json.dump(row, file)
    (file,) = open_rows(Source(path=str(path)))
    return Reader(file, Columns()).pair(file[0], Inferences())


def told(conversation):
    learned = [each.text for each in conversation.turns if each.role == "assistant" and each.supervised]
    return [each.content.name for each in conversation.images], conversation.turns[0].text, learned


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pair(tmp_path, form, suffix):
    pair = read(tmp_path, FORMS[form], suffix)
    assert [told(pair), told(pair.rejected)] == [(["a.png"], "Which?", [answer]) for answer in ("This", "That")]
    assert len(pair.turns) == len(pair.rejected.turns) == 2


def test_only_the_last_answers_are_compared(tmp_path):
    earlier = [ASKED, turn("assistant", "Hm"), turn("user", "Well?")]
    pair = read(tmp_path, {"image": "a.png", "messages": [*earlier, GOOD], "rejected_response": "That"})
    assert (told(pair)[2], told(pair.rejected)[2], len(pair.rejected.turns)) == (["This"], ["That"], 4)


def test_the_image_may_be_what_is_rejected(tmp_path):
    pair = read(tmp_path, {"images": ["a.png"], "messages": [ASKED, GOOD], "rejected_images": ["b.png"]})
    assert told(pair.rejected) == (["b.png"], "Which?", ["This"]) and len(pair.both_images) == 2


@pytest.mark.parametrize("form", FORMS)
def test_each_side_has_its_own_reasoning(tmp_path, form):
    own = {"reasoning": "Of both", "chosen_reasoning": "I look", "thinking_rejected": "I guess"}
    pair = read(tmp_path, FORMS[form] | own)
    assert [side.turns[-1].reasoning for side in (pair, pair.rejected)] == ["I look", "I guess"]


def test_each_side_may_have_its_own_prompt(tmp_path):
    own = {"chosen_image": "a.png", "rejected_image": "b.png", "chosen_prompt": "Which?", "rejected_prompt": "What?"}
    pair = read(tmp_path, own | {"chosen": "This", "rejected": "That"})
    assert [told(pair), told(pair.rejected)] == [(["a.png"], "Which?", ["This"]), (["b.png"], "What?", ["That"])]


def test_the_better_answer_alone_does_not_lose_its_reasoning(tmp_path):
    row = {"question": "Which?", "chosen": "This", "rejected": "That", "chosen_reasoning": "I look"}
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    (file,), columns = open_rows(Source(path=str(path))), Columns(answer="chosen", ignore=["rejected"])
    with pytest.raises(ColumnError, match=r"data\.columns\.reasoning=chosen_reasoning"):
        Reader(file, columns).read(file[0])
    named = Reader(file, columns.replace(reasoning="chosen_reasoning"))
    assert named.read(file[0]).conversation.turns[-1].reasoning == "I look"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"chosen": "Human: Which? Assistant: This", "rejected": "Human: Which? Assistant: That"}, "no question"),
        ({"question": "Which?", "chosen": "This", "rejected": ""}, "no rejected answer"),
        ({"question": "Which?", "chosen": "", "rejected": "That"}, "answer"),
        ({"question": "Which?", "chosen": "This", "rejected": "That", "rejected_response": "No"}, "both `rejected`"),
    ],
)
def test_half_a_pair_is_refused(tmp_path, row, message):
    with pytest.raises(RowError, match=message):
        read(tmp_path, row)


@pytest.mark.parametrize("answer", [{"from": "Paris", "to": "Rome"}, [{"name": "Ada", "role": "user"}]])
def test_json_with_the_keys_of_a_turn_stays_an_answer(tmp_path, answer):
    pair = read(tmp_path, {"question": "Which?", "chosen": answer, "rejected": json.dumps(answer).upper()})
    assert [told(pair)[2], told(pair.rejected)[2]] == [[json.dumps(answer)], [json.dumps(answer).upper()]]


@pytest.mark.parametrize(
    ("prompt", "start", "earlier"),
    [
        ([turn("user", "Hi"), turn("assistant", "Hello")], [], ["Hi", "Hello"]),
        ([turn("system", "Be brief"), turn("user", "Which?")], [], ["Be brief"]),
        ([turn("system", "Be brief")], [], ["Be brief"]),
        ("Hi", [turn("assistant", "Hello")], ["Hi", "Hello"]),
    ],
)
def test_a_prompt_that_the_sides_do_not_repeat_comes_before_them(tmp_path, prompt, start, earlier):
    start = [*start, turn("user", "Which?")]
    pair = read(tmp_path, {"prompt": prompt, "chosen": [*start, GOOD], "rejected": [*start, BAD]})
    assert [[each.text for each in side.turns[:-1]] for side in (pair, pair.rejected)] == [[*earlier, "Which?"]] * 2


@pytest.mark.parametrize(
    ("own", "is_pair"),
    [({}, True), ({"answer": "yes"}, True), ({"answer": "A cat"}, False), ({"messages": [ASKED, GOOD]}, False)],
)
def test_a_reviewers_flags_are_no_answers(own, is_pair):
    assert bool(rejected_keys({"question": "Which?", "chosen": True, "rejected": False} | own)) == is_pair

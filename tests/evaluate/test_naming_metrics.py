"""Several metrics, users' own, the one that is chosen, and what becomes of the results."""

import json
import logging
from xml.etree import ElementTree

import pandas as pd
import pytest
from typer.testing import CliRunner

from vlm import InputError, score_predictions
from vlm.cli.commands import app
from vlm.evaluate.metrics import find_metric
from vlm.evaluate.record import Answer, Record
from vlm.evaluate.scoring import judge_of

ROWS = [
    {"id": 1, "question": "Q1", "prediction": "red", "answer": "red", "category": "<b>", "Limits": {"most": 3}},
    {"id": 2, "question": "Q2", "prediction": "<think></think>blue", "answer": "glue", "Limits": {"most": 9}},
]
OWN = "def is_short(prediction, row):\n    return len(prediction) <= row['Limits']['most']\n"


def test_several_metrics_give_what_each_does_alone(write_rows, tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    path, names = str(write_rows(ROWS)), ["cer", "exact", f"{tmp_path}/own.py:is_short"]
    options = ["score", path, "--against", path, "--metric", "cer, exact", "--metric", names[2]]
    found = json.loads(CliRunner().invoke(app, [*options, "--json"]).stdout)
    alone = [json.loads(json.dumps(score_predictions(path, each, against=path).as_dict())) for each in names]
    assert [found | {"others": {}}, *found["others"].values()] == alone
    assert [each["score"] for each in alone] == pytest.approx([100 / 7, 50, 50])
    assert "own.py:is_short: 50.00" in CliRunner().invoke(app, options).stdout


def test_a_function_gets_the_whole_prediction_and_its_row():
    seen = []

    def noting(prediction, row):
        seen.append((prediction, row["answer"], row["answers"], row["Limits"]))
        return 0.25

    predictions = pd.DataFrame(ROWS)[["id", "prediction"]]
    result = score_predictions(predictions, noting, answers=[row | {"prediction": None} for row in ROWS])
    assert (result.metric, result.score) == ("noting", 25)
    assert seen == [(row["prediction"], row["answer"], [row["answer"]], row["Limits"]) for row in ROWS]


def test_a_function_needs_no_references():
    assert score_predictions([{"prediction": "a"}, {"prediction": "A"}], lambda text, row: text.isupper()).score == 50


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (OWN, "own.py:is_shot", "Did you mean is_short"),
        (OWN, "own.py", "FILE.py:FUNCTION"),
        (OWN, "other.py:is_short", "does not exist"),
        ("import nothing_of_the_kind", "own.py:f", r"cannot be run: ModuleNotFoundError.*own.py, line 1"),
        ("def f(text, row):\n    return row['x']", "own.py:f", r"row 1: .* raised KeyError: 'x' .*own.py, line 2"),
        ("def f(text, row): return 50", "own.py:f", "gave 50. Let it give a number from 0 to 1"),
        ("def f(text, row): return float('nan')", "own.py:f", "gave nan"),
        ("def f(text, row): pass", "own.py:f", "gave None"),
    ],
)
def test_faults_in_a_users_metric_stop_the_scoring(write_rows, tmp_path, source, name, message):
    (tmp_path / "own.py").write_text(source)
    with pytest.raises(InputError, match=message):
        score_predictions(write_rows(ROWS), f"{tmp_path}/{name}")


@pytest.mark.parametrize("metric", [3, {"exact": 1}, [lambda *_: 0, lambda *_: 1]])
def test_what_is_no_metric_is_refused(metric):
    with pytest.raises(InputError, match="metric"):
        score_predictions(ROWS, metric)


@pytest.mark.parametrize(
    ("metric", "row"),
    [
        ("exact", {"answer": "the left lung"}),
        (
            "exact",
            {"answer": 'Sure.\n<tool_call>{"name": "find", "arguments": {"city": "Oslo", "day": 2}}</tool_call>'},
        ),
        ("choice", {"choices": ["oak", "elm"], "answer": "elm"}),
        ("vqa", {"answers": ["red"] * 7 + ["pink"] * 3}),
        ("json", {"answer": '```json\n{"total": 3}\n```'}),
        ("json", {"answer": [{"bbox": [1, 2, 3, 4], "text": "STOP"}]}),
        ("iou", {"answer": '[{"bbox_2d": [1, 2, 3, 4], "label": "dog"}]'}),
        ("math", {"answer": "\\frac{1}{2}"}),
        ("cer", {"question": "Transcribe the line.", "answer": "Dear Ann"}),
        ("cider", {"question": None, "captions": ["A dog runs by.", "A dog on grass."]}),
        ("rouge", {"answer": "The heart is of normal size and the lungs are clear."}),
        ("rouge", {"answer": "หัวใจมีขนาดปกติและปอดทั้งสองข้างไม่มีความผิดปกติ"}),
        ("exact", {"answer": "โรงพยาบาล"}),
    ],
)
def test_the_references_choose_the_metric(caplog, metric, row):
    with caplog.at_level(logging.INFO, "vlm"):
        assert score_predictions([{"question": "Q", "prediction": "x"} | row] * 2).metric == metric
    assert f"Scoring with {metric}, since" in caplog.text


@pytest.mark.parametrize(
    ("metric", "answer", "wrong"),
    [
        ("json", {"a": 1}, "{}"),
        ("cer", "ab", "far too long"),
        ("cider", "a dog runs by us", "cats"),
        ("exact", "a", "b"),
    ],
)
def test_a_metric_is_a_reward_from_zero_to_one(metric, answer, wrong):
    right, metric = json.dumps(answer).strip('"'), find_metric(metric)
    records = [Record("rows", 1, answers=(each,)) for each in (right, "other words")]
    verdicts = map(judge_of(metric, records), (records[0].answered(Answer(each)) for each in (right, wrong)))
    assert list(map(metric.credit, verdicts)) == [pytest.approx(1), 0]


def test_a_result_shows_as_tables_in_a_notebook():
    page = ElementTree.fromstring(score_predictions([*ROWS, {"id": 3, "answer": "x"}], "exact,cer")._repr_html_())
    tables = [[[cell.text for cell in row] for row in table.iter("tr")] for table in page.iter("table")]
    assert [row[:3] for row in tables[0]] == [
        ["category", "n", "score"],
        ["(none)", "2", "0.00"],
        ["<b>", "1", "100.00"],
    ]
    assert [row[2] for row in tables[1][1:]] == ["40.00", "0.00"]
    assert tables[2][1][1:] == ["3", "counted as wrong: it has no prediction"]

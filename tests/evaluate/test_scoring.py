import io
import json
import subprocess
import sys

import numpy as np
import openpyxl
import pytest
from typer.testing import CliRunner

from vlm.cli.commands import app
from vlm.errors import InputError
from vlm.evaluate import score_predictions
from vlm.evaluate.benchmark import load_benchmark, submission
from vlm.evaluate.record import Record


def rows_scoring(scores, **columns):
    return [
        {"question_id": index, "prediction": "a" if score else "b", "answers": ["a"]}
        | {name: values[index] for name, values in columns.items()}
        for index, score in enumerate(scores)
    ]


def normal_interval(values):
    return 100 * (np.mean(values) + np.array([-1.96, 1.96]) * np.std(values) / np.sqrt(len(values)))


def test_the_interval_resamples_images_and_not_questions(write_rows):
    by_image = np.random.default_rng(0).random(200) < 0.4
    scores = by_image.repeat(9)
    images = [f"{index // 9}.jpg" for index in range(len(scores))]
    clustered = score_predictions(write_rows(rows_scoring(scores, image=images)), "exact")
    independent = score_predictions(write_rows(rows_scoring(scores)), "exact")
    assert clustered.interval == pytest.approx(normal_interval(by_image), abs=0.6)
    assert independent.interval == pytest.approx(normal_interval(scores), abs=0.2)
    assert score_predictions(write_rows(rows_scoring([0, 1], image=["a.jpg"] * 2)), "exact").interval is None


def test_a_comparison_is_paired_in_any_order(write_rows):
    old = np.random.default_rng(0).random(1000) < 0.5
    new = old.copy()
    new[np.flatnonzero(~old)[:30]], new[np.flatnonzero(old)[:10]] = True, False
    ours, theirs = write_rows(rows_scoring(new), "new.jsonl"), write_rows(rows_scoring(old)[::-1], "old.jsonl")
    found = score_predictions(ours, "exact", against=theirs).against
    assert (found.difference, found.better, found.worse) == (pytest.approx(2), 30, 10)
    assert found.interval == pytest.approx(normal_interval(new.astype(int) - old), abs=0.15)
    with pytest.raises(InputError, match=r"1 rows have no partner.*new.jsonl, row 1000"):
        score_predictions(ours, "exact", against=write_rows(rows_scoring(old)[:-1], "old.jsonl"))


def test_breakdown_by_any_column(write_rows):
    path = write_rows(rows_scoring([1, 0, 1, 1], questionTypes=[["form"], ["form", "table"], None, " TABLE"]))
    subsets = score_predictions(path, "exact", by=["questionTypes"]).breakdown["questionTypes"]
    assert {value: (each.n, each.score) for value, each in subsets.items()} == {
        "(none)": (1, 100),
        "form": (2, 50),
        "table": (2, 50),
    }
    with pytest.raises(InputError, match="Did you mean question_types"):
        score_predictions(path, "exact", by=["type_question_types"])


def test_faults_never_shrink_the_denominator(write_rows):
    rows = rows_scoring([1] * 7)
    rows[1]["prediction"], rows[2]["answers"], rows[3]["question_id"], rows[4]["prediction"] = None, [], 0, {"a": 1}
    del rows[5]["question_id"]
    path = write_rows(rows)
    path.write_text(path.read_text() + '{"prediction": "a", "answ')
    result = score_predictions(path, "exact")
    assert (result.n, result.score) == (8, 50)
    assert sorted(problem.row for problem in result.problems) == [2, 3, 4, 5, 6, 8]


def test_an_answer_file_decides_the_denominator(write_rows):
    llava = write_rows([{"question_id": index, "prompt": "Q", "text": "a"} for index in (0, 1, 3)])
    notes = [{"question_id": index, "answer": text} for index, text in [(0, "a"), (1, "a"), (1, "b"), (2, "a")]]
    result = score_predictions(llava, "exact", answers=write_rows([*notes, {"id": 3, "answer": "a"}], "notes.jsonl"))
    assert (result.n, result.score) == (4, 50)
    assert ["different answers" in result.problems[0].reason, "no row for it" in result.problems[1].reason] == [1, 1]
    with pytest.raises(InputError, match="--answers"):
        score_predictions(llava, "exact")


def test_submission_formats():
    records = [
        Record("f", 1, id="12", question="=1+1", choices=("None", "007"), prediction="<think>1</think>Two Dogs."),
        Record("f", 2, id="13", error="no image"),
    ]

    def written(benchmark):
        return submission(records, load_benchmark(benchmark))[1]

    assert json.loads(written("vqav2")) == [
        {"question_id": 12, "answer": "2 dogs"},
        {"question_id": 13, "answer": ""},
    ]
    assert json.loads(written("docvqa"))[0] == {"questionId": 12, "answer": "Two Dogs."}
    header, first, _ = openpyxl.load_workbook(io.BytesIO(written("mmbench"))).active.rows
    cells = {name.value: cell for name, cell in zip(header, first, strict=True)}
    assert [cells[name].value for name in ("index", "A", "B", "prediction")] == [12, "None", "007", "Two Dogs."]
    assert (cells["question"].value, cells["question"].data_type) == ("=1+1", "s")


def test_the_command_needs_no_torch(write_rows, tmp_path):
    path = write_rows(rows_scoring([1, 0], category=["[red]x", "\x1b[2J"]))
    program = "import sys; sys.modules['torch'] = None; from vlm.cli import main; main()"

    def run(*options):
        command = [sys.executable, "-c", program, "score", path, "--metric", *options]
        return subprocess.run(command, capture_output=True, text=True)

    found = json.loads(run("anls", "--json", "--report", tmp_path / "report.html").stdout)
    assert (found["metric"], found["score"], found["n"]) == ("anls", 50, 2)
    text = run("exact").stdout
    assert "[red]x" in text and "\x1b" not in text
    refusal = run("exakt")
    assert (refusal.returncode, refusal.stdout) == (2, "") and "Did you mean exact" in refusal.stderr


@pytest.mark.parametrize("name", ["{}.png", "{}/1.png"])
@pytest.mark.parametrize("ids", [[], [0, 1, 2], [3, 2, 1]])
def test_references_go_by_the_image_when_ids_are_row_numbers(write_rows, name, ids):
    rows = [
        {"image": name.format(colour), "question": "Colour?", "answer": colour} for colour in ("red", "tan", "teal")
    ]
    given = [
        {"question_id": n, "image": r["image"], "question": "Colour?", "prediction": r["answer"]}
        for n, r in enumerate(rows, 1)
    ]
    references = [row | {"id": each} for row, each in zip(rows, ids, strict=True)] if ids else rows
    result = score_predictions(write_rows(given), "exact", answers=write_rows(references, "references.jsonl"))
    assert (result.score, result.n) == (100, 3)


def test_an_id_does_not_lend_another_images_reference(write_rows):
    given = [{"id": n, "image": f"{name}.png", "question": "Red?", "prediction": "no"} for n, name in enumerate("ab")]
    references = [{"id": n, "image": f"{name}.png", "question": "Red?", "answer": "no"} for n, name in enumerate("ac")]
    result = score_predictions(write_rows(given), "exact", answers=write_rows(references, "references.jsonl"))
    assert (result.n, len(result.problems)) == (3, 2)


def test_a_comparison_goes_by_what_is_asked(write_rows):
    def asking(questions, scores, name):
        return write_rows(rows_scoring(scores, question=[f"Is it {each}?" for each in questions]), name)

    ours = asking("abc", [1, 1, 0], "ours.jsonl")
    reordered = score_predictions(ours, "exact", against=asking("cba", [0, 1, 1], "reordered.jsonl")).against
    assert (reordered.better, reordered.worse) == (0, 0)
    wrapped = write_rows(rows_scoring([1, 0, 0], question=[f"USER: Is it {each}? Be brief." for each in "abc"]))
    assert score_predictions(ours, "exact", against=wrapped).against.better == 1
    with pytest.raises(InputError, match="same questions"):
        score_predictions(ours, "exact", against=asking("xyz", [1, 1, 0], "other.jsonl"))


@pytest.mark.parametrize("column", ["choices", "options"])
@pytest.mark.parametrize("prediction", ["B", "The answer is B because 1 + 1 is 2.", "B, since 1 + 1 is 2."])
def test_a_number_among_numbers_is_the_option_itself(write_rows, column, prediction):
    assert (
        score_predictions(write_rows([{column: [1, 2, 3], "answer": 2, "prediction": prediction}]), "choice").score
        == 100
    )


def test_a_report_never_replaces_the_predictions(write_rows):
    path = write_rows(rows_scoring([1, 0], kind="xy"))
    with pytest.raises(InputError, match="would replace"):
        score_predictions(path, "exact", report=path)
    assert set(score_predictions(path, "exact", by="kind").breakdown["kind"]) == {"x", "y"}


def swift(question, response, labels):
    turns = [{"role": "user", "content": f"<image>{question}"}, {"role": "assistant", "content": response}]
    return {"response": response, "labels": labels, "messages": turns, "images": [{"bytes": None, "path": "a.png"}]}


@pytest.mark.parametrize(
    "row",
    [
        lambda said, truth: {"prompt": "user\nQ\nassistant\n", "predict": said, "label": f"{truth}\n"},
        lambda said, truth: swift("Q", said, truth),
        lambda said, truth: {"messages": swift("Q", truth, None)["messages"], "prediction": said},
        lambda said, truth: {"instruction": "Q", "output": truth, "prediction": said},
        lambda said, truth: {"file_name": "a.png", "caption": ["yew", truth], "prediction": said},
        lambda said, truth: {"question": "Q", "answer": str([truth] * 2 + ["yew"]), "prediction": said},
    ],
    ids=["LLaMA-Factory", "ms-swift", "messages", "alpaca", "captions", "printed"],
)
def test_other_programs_predictions(write_rows, row):
    assert score_predictions(write_rows([row("elm", "elm"), row("oak", "ash")]), "exact").score == 50


def test_a_prediction_is_never_its_own_reference(write_rows):
    with pytest.raises(InputError, match="has no references"):
        score_predictions(write_rows([swift("Q", "elm", None)]), "exact")


def test_references_may_point_into_the_options_of_another_file(write_rows):
    given = [{"id": n, "options": ["1", "2", "0"], "prediction": letter} for n, letter in enumerate("ACB")]
    references = [{"id": n, "answer": index, "split": "test"} for n, index in enumerate("022")]
    path = write_rows([*references, {"id": 9, "answer": "0", "split": "train"}], "references.jsonl")
    result = score_predictions(write_rows(given), "choice", answers=path, columns={"answer_as": "index"})
    assert (result.n, round(result.score)) == (3, 67)


def test_the_command_takes_columns(write_rows):
    path = write_rows([{"guess": "a", "truth": "a", "answer": "b"}])

    def run(*options):
        return CliRunner().invoke(app, ["score", str(path), "--metric", "exact", "--json", *options])

    assert "--column prediction" in str(run().exception)
    assert "Did you mean guess" in str(run("--column", "prediction=gues").exception)
    assert json.loads(run("--column", "prediction=guess", "--column", "answer=truth").stdout)["score"] == 100


def test_a_breakdown_has_numbers_in_their_order():
    counts = ["10", "many", "2", "-1", "2.5"]
    result = score_predictions(rows_scoring([1] * 5, count=counts), "exact", by="count")
    assert list(result.breakdown["count"]) == ["-1", "2", "2.5", "10", "many"]


def test_files_without_ids_or_questions_name_the_way_to_match_them():
    predictions, answers = [{"image": "a.png", "prediction": "oak"}], [{"image": "a.png", "answer": "oak"}]
    with pytest.raises(InputError, match=r"data\.columns\.id=NAME"):
        score_predictions(predictions, answers=answers)
    assert score_predictions(predictions, answers=answers, columns={"id": "image"}).score == 100


def test_a_warning_names_the_option_and_not_a_recipes_key(tmp_path, caplog):
    (path := tmp_path / "a.csv").write_text("prediction,answer\nun été très chaud,un été très chaud\n", "cp1252")
    assert CliRunner().invoke(app, ["score", str(path)]).exit_code == 0
    assert "set --encoding" in caplog.text

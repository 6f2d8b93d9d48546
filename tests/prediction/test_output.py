import csv

import openpyxl
import pytest
from openpyxl.utils.escape import unescape

from vlm.data.rows.formulas import guarded, unguarded
from vlm.errors import InputError
from vlm.evaluate import score_predictions
from vlm.evaluate.rows import Reading
from vlm.prediction.output import Output

FORMULAS = ["=1+1", " =A1", "+cmd|x", "-2+3", "@SUM(A1)"]
TEXTS = ["-5", "+1.5e3", "-", "007", "a=b", "naïve 猫", 'two\n"lines"', "\x1b[0m", "_x0041_", "#N/A"]


def written(path, values):
    output = Output(path)
    output.prepare("rows.jsonl", len(values))
    output.write({"=name": value, "prediction": value} for value in values)
    return path


def test_no_cell_of_a_csv_file_is_a_formula(tmp_path):
    with written(tmp_path / "a.csv", FORMULAS + TEXTS).open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    expected = [f"'{text}" for text in FORMULAS] + TEXTS
    assert [row["prediction"] for row in rows] == [row["'=name"] for row in rows] == expected


def test_a_workbook_holds_each_text_as_it_is(tmp_path):
    sheet = openpyxl.load_workbook(written(tmp_path / "a.xlsx", [*FORMULAS, *TEXTS, 2**60, ["a", 1]])).active
    assert {cell.data_type for column in "AB" for cell in sheet[column]} == {"s"}
    assert [unescape(cell.value) for cell in sheet["B"][1:]] == [*FORMULAS, *TEXTS, str(2**60), '["a", 1]']


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_a_table_reads_back_as_it_was_written(tmp_path, name):
    values = [*FORMULAS, *TEXTS, "'=1", "'tis", "''"]
    (part,) = Reading().parts(written(tmp_path / name, values))
    assert [(row["=name"], row["prediction"]) for row in part.file] == [(value, value) for value in values]


def test_a_long_run_of_digits_is_guarded_without_backtracking():
    text = "-" + "1" * 200_000 + "+A1"
    assert (guarded(text), unguarded(f"'{text}")) == (f"'{text}", text)


def test_an_apostrophe_stays_in_any_other_table(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nQ,'=1\n")
    (part,) = Reading().parts(tmp_path / "a.csv")
    assert part.file[0]["answer"] == "'=1"


def test_right_answers_in_a_csv_file_have_no_errors(tmp_path):
    rows = [{"id": at, "question": "Read it.", "answer": text} for at, text in enumerate(["+33 1 23", "- tea"])]
    output = Output(tmp_path / "a.csv")
    output.prepare("rows.jsonl", len(rows))
    output.write({"id": row["id"], "prediction": row["answer"]} for row in rows)
    assert score_predictions(output.path, "cer", answers=rows).score == 0


def test_what_a_workbook_cannot_hold_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Row 2: .* 40,000 characters"):
        written(tmp_path / "a.xlsx", ["a", "a" * 40_000])
    assert not (tmp_path / "a.xlsx").exists()
    with pytest.raises(InputError, match="a workbook holds"):
        Output(tmp_path / "a.xlsx").prepare("rows.jsonl", 2_000_000)

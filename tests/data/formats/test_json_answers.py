import sys
from datetime import date
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vlm.data.formats import Reader
from vlm.data.formats.conventions import Inferences
from vlm.data.rows import open_file
from vlm.errors import RowError
from vlm.recipe.schema import Columns

RECEIPT = '{"shop": "Café \\"Ost\\"", "items": [{"name": "Tea", "price": 3.50, "n": 2}], "paid": true, "tip": null}'


def learned(path, **columns):
    reader = Reader(file := open_file(path), Columns(**columns))
    return [reader.conversation(row, 0, Inferences()).turns[-1].text for row in file.scan()]


def written(folder, row):
    (folder / "rows.jsonl").write_text(f"{row}\n" * 2, encoding="utf-8")
    return folder / "rows.jsonl"


@pytest.mark.parametrize(
    "row",
    [
        '{"question": "Q", "answer": %s}',
        '{"instruction": "Q", "output": %s}',
        '{"question": "Q", "answers": [%s]}',
        '{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": %s}]}',
        '{"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": %s}]}',
    ],
)
def test_an_object_is_learned_as_it_was_written(tmp_path, row):
    assert learned(written(tmp_path, row % RECEIPT)) == [RECEIPT] * 2


@pytest.mark.parametrize(
    "answer",
    [
        '[{"text": "STOP", "box": [1, 2, 3, 4]}]',
        '[{"type": "text", "text": "Dear Ann", "bbox": [1, 2, 3, 4]}]',
        '{"type": "invoice", "value": 3}',
        '{"answer": "B", "reason": "It is red."}',
        '{"total": null}',
        "{}",
        "[[1, 2, 3, 4], [5, 6, 7, 8]]",
    ],
)
def test_objects_that_resemble_other_things(tmp_path, answer):
    assert learned(written(tmp_path, f'{{"question": "Q", "answer": {answer}}}')) == [answer] * 2


@pytest.mark.parametrize("answer", ['{"text": "A"}', '[{"type": "text", "text": "A"}]', '[{"answer": "A"}]', '["A"]'])
def test_parts_and_references_are_json_only_on_request(tmp_path, answer):
    path = written(tmp_path, f'{{"question": "Q", "answer": {answer}}}')
    assert learned(path) == ["A"] * 2
    assert learned(path, verbatim=["answer"]) == [answer] * 2


def test_arrow_adds_no_keys(tmp_path):
    answers = [{"total": Decimal("3.50")}, {"day": date(2024, 5, 1)}]
    pq.write_table(
        pa.Table.from_pylist([{"question": "Q", "answer": each} for each in answers]), tmp_path / "a.parquet"
    )
    assert learned(tmp_path / "a.parquet") == ['{"total": 3.50}', '{"day": "2024-05-01"}']


def test_an_answer_that_is_nested_too_deeply_spoils_only_its_row(tmp_path):
    answer = reduce(lambda inner, _: {"a": inner}, range(sys.getrecursionlimit()), 1)
    reader = Reader(open_file(written(tmp_path, '{"question": "Q", "answer": "A"}')), Columns())
    with pytest.raises(RowError, match="nested too deeply"):
        reader.read({"question": "Q", "answer": answer})

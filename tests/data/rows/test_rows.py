import csv
import datetime
import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.datafiles import CONTAINERS, as_text, write_rows, write_workbook
from vlm.data.rows import jsonfiles, list_files, open_file, open_rows, plain_names
from vlm.data.rows.hub import open_hub
from vlm.errors import InputError, RowError
from vlm.recipe.schema import DataSection, Source

ANSWERS = ["007", "NA", "None", "null", "1,5", "1e3", "TRUE", 'a "b"; c', "two\nlines", " spaced", "café – 5 €"]
ROWS = [{"question": f"Why {number}?", "answer": answer} for number, answer in enumerate(ANSWERS)]
SEEDED = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def read(path, **keys):
    return list(open_file(path, DataSection(train=str(path), **keys)))


def saved(folder, content, name="rows.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_text_that_was_saved(tmp_path, container):
    rows = ROWS * 30
    misnamed = write_rows(tmp_path / f"rows.{container}", rows).rename(tmp_path / "Rows .DAT")
    file = open_file(misnamed)
    assert list(file) == rows
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(file.__getitem__, range(len(rows) - 1, -1, -1))) == rows[::-1]
    assert pickle.loads(pickle.dumps(file))[301] == rows[301]
    with pytest.raises(IndexError):
        file[len(rows)]


words = st.text("ab Z09,;\t\"'\\{}[]:\n<>", max_size=12).map(lambda text: f"x{text}x")
texts = st.one_of(words, st.sampled_from(ANSWERS), st.sampled_from(["Größe", "déjà vu", "it’s"]))
tables = st.lists(st.fixed_dictionaries({"image": words, "question": texts, "answer": texts}), min_size=1, max_size=5)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


@SEEDED
@given(
    tables,
    encodings,
    line_ends,
    st.sampled_from(",;\t"),
    st.sampled_from(["", "sep={0}\n", "Questions\n\n", "Our data, 2024{0}{0}\n{0}{0}\n", "Author{0}me\nYear{0}24\n"]),
    st.sampled_from(["", "\n\n", "{0}{0}\n", "  \n"]),
    st.sampled_from([str.lower, str.upper, str.title]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_table_saved_in_any_way_reads_the_same(
    tmp_path_factory, rows, encoding, end, delimiter, above, below, spell, quoting
):
    renamed = [{spell(name): cell for name, cell in row.items()} for row in rows]
    text = above.format(delimiter) + as_text(renamed, "csv", delimiter=delimiter, quoting=quoting)
    content = (text + below.format(delimiter)).replace("\n", end).encode(encoding)
    # Such a cell may look like whole rows, which only the key can settle.
    quotes = any("\n" in cell and delimiter in cell for row in rows for cell in row.values()) or None
    assert [plain_names(row) for row in read(saved(tmp_path_factory.getbasetemp(), content), quotes=quotes)] == rows


@SEEDED
@given(tables, encodings, line_ends, st.sampled_from(["array", "indented", "lines", "joined", "wrapped"]), st.data())
def test_json_saved_in_any_way_reads_the_same(tmp_path_factory, rows, encoding, end, layout, data):
    text = {
        "array": as_text(rows, "json"),
        "indented": as_text(rows, "json", indent=2),
        "lines": as_text(rows, "jsonl").replace("\n", "\n\n"),
        "joined": "\n".join(as_text(row, "json", indent=1) for row in rows),
        "wrapped": as_text({"version": 1, "data": rows}, "json", indent=1),
    }[layout]
    name = data.draw(st.sampled_from(["rows.json", "rows.JSONL", "rows.txt"]))
    assert read(saved(tmp_path_factory.getbasetemp(), text.replace("\n", end).encode(encoding), name)) == rows


@SEEDED
@given(st.sampled_from(["json", "jsonl", "csv", "tsv"]), st.data())
def test_damage_never_crashes_a_reader(tmp_path_factory, kind, data):
    content = as_text(ROWS, kind).encode()
    start = data.draw(st.integers(0, len(content)))
    content = content[:start] + data.draw(st.binary(max_size=4)) + content[start + data.draw(st.integers(0, 600)) :]
    path = saved(tmp_path_factory.getbasetemp(), content, f"rows.{kind}")
    try:
        assert all(isinstance(row, dict | RowError) for row in open_file(path).scan())
    except InputError as error:
        assert str(path) in str(error)


@pytest.mark.parametrize("block", [1, 7, 64])
def test_values_may_lie_across_the_window(tmp_path, monkeypatch, block):
    rows = [{"n": -1.5e-7 * block, "flags": [True, None], "text": "é\\ ]} 😀" * size} for size in range(40)]
    path = saved(tmp_path, "\ufeff// exported today\n" + json.dumps(rows, indent=1), "rows.json")
    monkeypatch.setattr(jsonfiles, "BLOCK", block)
    with path.open("rb") as stream:
        spans = list(jsonfiles._value_spans(stream, path))
    assert [json.loads(path.read_bytes()[start : start + size]) for start, size, _ in spans] == rows


@pytest.mark.parametrize(
    "bad", [b'{"question": "cut', b"[1, 2]", b'{"answer": "caf\xe9"}', b'{"a":' * 5000, b"nonsense"]
)
@pytest.mark.parametrize("place", [0, 1, 11])
def test_a_bad_line_spoils_only_itself(tmp_path, bad, place):
    lines = as_text(ROWS, "jsonl").encode().splitlines()
    file = open_file(saved(tmp_path, b"\n".join([*lines[:place], bad, *lines[place:]]), "rows.jsonl"))
    rows = list(file.scan())
    assert isinstance(rows.pop(place), RowError) and rows == ROWS
    with pytest.raises(InputError, match=rf"rows.jsonl, row {place + 1}: "):
        list(file)


def test_a_broken_array_is_refused_at_its_line(tmp_path):
    text = as_text(ROWS, "json", indent=1)
    with pytest.raises(InputError, match=r"row 2 \(line 8\): this is not valid JSON"):
        read(saved(tmp_path, text.replace('"NA"', "NA"), "rows.json"))
    with pytest.raises(InputError, match="cut short"):
        read(saved(tmp_path, text[:-1], "rows.json"))


def test_a_row_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonfiles, "MAX_ROW_BYTES", 100)
    rows = list(open_file(write_rows(tmp_path / "rows.jsonl", [ROWS[0], {"text": "x" * 999}, ROWS[1]])).scan())
    assert "the limit" in str(rows.pop(1)) and rows == ROWS[:2]


def test_stray_quotes_and_commas_do_not_move_text_between_rows(tmp_path):
    rows = list(open_file(saved(tmp_path, 'question,answer\na,"open\nb,1,5\nc,5" nail\nd,"x,y"\n')).scan())
    assert "not valid CSV" in str(rows[0]) and "3 cells, but the header has 2" in str(rows[1])
    assert rows[2:] == [{"question": "c", "answer": '5" nail'}, {"question": "d", "answer": "x,y"}]
    unquoted = read(saved(tmp_path, 'question\tanswer\na\t"Stop" sign\nb\t"\n'))
    assert [row["answer"] for row in unquoted] == ['"Stop" sign', '"']


def test_a_padded_table_loses_its_padding(tmp_path):
    assert read(saved(tmp_path, 'question, answer \nWhy?, "1, 2" \n')) == [{"question": "Why?", "answer": "1, 2"}]


def test_an_ambiguous_delimiter_is_named_and_a_key_settles_it(tmp_path):
    path = saved(tmp_path, "a,b;c\n1,2;3\n")
    with pytest.raises(InputError, match=r"',' or ';'. Set data.delimiter"):
        read(path)
    assert read(path, delimiter=";") == [{"a,b": "1,2", "c": "3"}]


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        ("cp1251", "Привет мир"),
        ("gb18030", "是"),
        ("shift_jis", "こんにちは"),
        ("cp1250", "było można"),
        ("cp1250", "żółty"),
        ("cp1250", "červená"),
        ("cp1254", "kırmızı"),
        ("mac_roman", "crème déjà"),
        *(("cp1252", word) for word in ("naïve", "così è", "5 m³", "“x”", "É", "cœur", "¿Qué?", "blå ø æ")),
    ],
)
@pytest.mark.parametrize("english", [0, 30])
def test_a_code_page_is_told_from_a_few_words(tmp_path, encoding, answer, english):
    text = "image,question,answer\n" + "car.png,What is shown?,a green car\n" * english + f"a.png,Why?,{answer}\n"
    assert read(saved(tmp_path, text.encode(encoding)))[-1]["answer"] == answer


def test_a_code_page_that_cannot_be_told_is_named_and_a_key_settles_it(tmp_path):
    path = saved(tmp_path, "question,answer\nWhy?,빨간색\n".encode("cp949"))
    with pytest.raises(InputError, match=r"data\.encoding"):
        read(path)
    assert read(path, encoding="cp949")[0]["answer"] == "빨간색"


@pytest.mark.parametrize("delimiter", "\t,;")
def test_stray_quotes_never_join_rows(tmp_path, delimiter):
    path = saved(tmp_path, 'question,answer\nx,"Hello\ny,b\nz,5"\n'.replace(",", delimiter))
    with pytest.raises(InputError, match=r"row 1: .* 3 whole rows.*data.quotes=false"):
        read(path)
    assert [row["answer"] for row in read(path, quotes=False)] == ['"Hello', "b", '5"']
    assert len(read(path, quotes=True)) == 1
    with pytest.raises(InputError, match="whole rows"):
        read(path)


@pytest.mark.parametrize("answer", ["Sure!\nWell, yes", "Total\n1,000\n2,000", "x,y\n1,2", 'Say\n"a",b'])
def test_a_cell_of_several_lines_is_no_row(tmp_path, answer):
    rows = [{"question": "Why?", "answer": answer}]
    assert read(write_rows(tmp_path / "rows.csv", rows)) == rows


def test_a_named_code_page_leaves_utf8_files_alone(tmp_path, warnings):
    for encoding in ("cp1251", "utf-8"):
        path = saved(tmp_path, "question,answer\nWhy?,Привет\n".encode(encoding))
        assert read(path, encoding="cp1251")[0]["answer"] == "Привет"
    assert len(warnings) == 1 and "valid UTF-8" in warnings[0]


def test_a_guessed_encoding_is_warned_of_under_each_name_of_the_same_content(tmp_path, warnings):
    for name in ("first.csv", "cached.csv"):
        read(saved(tmp_path, "question,answer\nWhy?,café\n".encode("cp1252"), name))
        assert f"{name} is not UTF-8" in warnings.pop()


TYPED_DOLLARS = r'"$"#,##0.00_);[Red]\("$"#,##0.00\)'
ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'


@pytest.mark.parametrize(
    ("value", "form", "shown"),
    [
        (2.5, "0", "3"),
        (1.005, "0.00", "1.01"),
        (0.125, "0%", "13%"),
        (0.05, "00%", "05%"),
        (-1234.5, "#,##0", "-1,235"),
        (0.125, r"0.0\ %", "12.5 %"),
        (-7, "000", "-007"),
        (12.5, TYPED_DOLLARS, "$12.50"),
        (-12.5, TYPED_DOLLARS, "($12.50)"),
        (1234.5, ACCOUNTING, "$1,234.50"),
        (0, ACCOUNTING, "$0.00"),
        (-3, r"#,##0.00\ [$€-407]", "-3.00 €"),
        (-3, "£0;[Red]£0", "-£3"),
        (2.25, '0.0" kg; net"', "2.3 kg; net"),
        (0, "+0.0;-0.0;0.0", "0.0"),
        (1500, '[>=1000]0,"k";0', "1500"),
        (1500, '#,##0,"k"', "1500"),
        (0.5, "# ?/?", "0.5"),
        (1500, "0.00E+00", "1500"),
    ],
)
def test_a_workbook_formats_numbers_as_excel_does(tmp_path, value, form, shown):
    workbook = write_workbook(path := tmp_path / "rows.xlsx", Data=[["question", "answer"], ["Why?", value]])
    workbook["Data"]["B2"].number_format = form
    workbook.save(path)
    assert read(path)[0]["answer"] == shown


def test_a_formula_that_was_never_computed_is_not_an_empty_cell(tmp_path):
    table = [["image", "question", "note"], ['=B2&".png"', "a", ""], ["b.png", "b", "=1+1"]]
    write_workbook(tmp_path / "rows.xlsx", Data=table)
    failed, row = open_file(tmp_path / "rows.xlsx").scan()
    assert "the image cell is a formula with no saved value" in str(failed) and row["image"] == "b.png"


def test_single_precision_keeps_its_digits(tmp_path):
    pq.write_table(pa.table({"answer": pa.array([0.1, None], pa.float32())}), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == [{"answer": 0.1}, {"answer": None}]


def test_a_workbook_gives_what_its_cells_show(tmp_path):
    path = tmp_path / "rows.xlsx"
    answers = [7, 0.25, 2.5, 0.1 + 0.2, True, datetime.date(2024, 2, 1), "#REF!"]
    table = [["Survey"], [], ["image", "question", "answer"], *(["a.png", "Why?", answer] for answer in answers)]
    workbook = write_workbook(path, Notes=[["Made by us"]], Data=table)
    for cell, form in {"C4": "000", "C5": "0%", "C6": "0.00"}.items():
        workbook["Data"][cell].number_format = form
    workbook["Data"].merge_cells("A4:A6")
    workbook.save(path)
    *rows, failed = open_file(path).scan()
    assert [row["answer"] for row in rows] == ["007", "25%", "2.50", "0.3", "TRUE", "2024-02-01"]
    assert {row["image"] for row in rows} == {"a.png"} and "#REF!" in str(failed)


def test_two_sheets_are_named_and_a_key_settles_it(tmp_path):
    path = tmp_path / "rows.xlsx"
    write_workbook(path, **{name: [["question", "answer"], ["Which?", name]] for name in ("Train", "Test")})
    with pytest.raises(InputError, match=r"'Train', 'Test'. Choose one with data.sheet"):
        read(path)
    assert read(path, sheet="test")[0]["answer"] == "Test"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (gzip.compress(b"{}\n" * 99)[:-9], "damaged gzip"),
        (b"PAR1 cut short", "as Parquet"),
        (b"PK\x03\x04 cut short", "Excel workbook"),
        (b"\xd0\xcf\x11\xe0", "old or password-protected"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"question,answer,answer\na,b,c", "2 columns named 'answer'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused_by_name(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read(saved(tmp_path, content))


def test_folders_and_globs(tmp_path):
    folder = tmp_path / "set [v2]"
    for name in ("b.JSONL", "a.csv", "sub/c.json.gz", ".hidden.json", "~$lock.csv", "state.json", "a.png"):
        write_rows(folder / name, ROWS)
    names = {pattern: [path.name for path in list_files(folder / pattern)] for pattern in ("", "*", "*.csv", "**/c*")}
    assert names[""] == names["*"] == ["a.csv", "b.JSONL", "c.json.gz"]
    assert (names["*.csv"], names["**/c*"]) == (["a.csv"], ["c.json.gz"])
    for pattern, cause in {"*.tsv": "No file matches", "d.json": "does not exist"}.items():
        with pytest.raises(InputError, match=cause):
            list_files(folder / pattern)


def test_the_fingerprint_follows_content_and_a_changed_file_is_never_misread(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    before = open_file(path)
    assert before.fingerprint == open_file(write_rows(tmp_path / "moved" / "other.jsonl", ROWS)).fingerprint
    write_rows(path, ROWS[::-1])
    assert read(path) == ROWS[::-1] and open_file(path).fingerprint != before.fingerprint
    with pytest.raises(InputError, match="changed while it was being read"):
        before[0]


def test_a_hub_data_set_keeps_its_images_as_bytes(monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = [{"image": {"bytes": b"undecoded", "path": None}, "question": f"Why {number}?"} for number in range(3)]
    features = datasets.Features({"image": datasets.Image(), "question": datasets.Value("string")})
    served = {("some/set", "vqa", "test"): datasets.Dataset.from_list(rows, features)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, subset, split: served[path, subset, split])
    (file,) = open_rows(Source(path="some/set", subset="vqa", split="test"))
    assert list(file) == rows and file[2] == rows[2]
    with pytest.raises(InputError, match="the hub did not give it"):
        open_rows(Source(path="some/other"))
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match="pip install datasets"):
        open_rows(Source(path="some/set"))


@pytest.mark.parametrize("container", ["hub", "parquet", "arrow"])
def test_json_fields_and_class_labels_give_what_they_mean(container, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    if not hasattr(datasets, "Json"):
        pytest.skip("this version of datasets has no JSON fields")
    turns = [{"content": [{"type": "text", "text": "Why?"}]}, {"content": "Teal."}, {"content": None}]
    features = {
        "messages": datasets.List({"content": datasets.Json()}),
        "answer": datasets.ClassLabel(names=["n", "y"]),
    }
    stored = [{"messages": turns, "answer": 1}, {"messages": None, "answer": -1}]
    dataset = datasets.Dataset.from_list(stored, datasets.Features(features))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: dataset)
    dataset.to_parquet(tmp_path / "parquet")
    dataset.save_to_disk(tmp_path / "arrow")
    (file,) = open_rows(Source(path="some/set" if container == "hub" else str(tmp_path / container)))
    rows = [{"messages": turns, "answer": "y"}, {"messages": None, "answer": None}]
    assert list(file) == rows and pickle.loads(pickle.dumps(file))[0] == rows[0]


def test_a_hub_data_set_may_keep_its_images_in_an_archive(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    with zipfile.ZipFile(tmp_path / "train.zip", "w") as archive:
        archive.writestr("a.png", b"undecoded")
    rows = [{"image": {"bytes": None, "path": f"zip://{name}.png::{tmp_path / 'train.zip'}"}} for name in "ab"]
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: datasets.Dataset.from_list(rows))
    (file,) = open_rows(Source(path="some/set"))
    found, missing = file.scan()
    assert found == file[0] and found["image"]["bytes"] == b"undecoded"
    assert isinstance(missing, RowError) and "b.png" in str(missing)


@pytest.mark.parametrize("name", ["train.csv", "train.tsv", "metadata.csv"])
def test_a_hub_tables_cells_stay_text(name, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    answers = ["007", "1.50"] if name == "metadata.csv" else ["007", "1.50", "NA"]
    (folder := tmp_path / "set" / "train").mkdir(parents=True)
    lines = "\n".join(["file_name,answer", *(f"a.png,{answer}" for answer in answers)])
    (folder / name).write_text(lines.replace(",", "\t") if name.endswith("tsv") else lines)
    if name == "metadata.csv":
        (folder / "a.png").write_bytes(b"undecoded")
    rows = open_hub(Source(path=str(folder.parent), split="train"))  # `datasets` reads a folder like a repository
    assert [row["answer"] for row in rows] == answers


@pytest.mark.parametrize("name", ["train.csv", "metadata.csv"])
def test_a_cached_hub_data_set_opens_offline(name, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache := tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set" / "train").mkdir(parents=True)
    (folder / name).write_text("file_name,answer\na.png,teal")
    if name == "metadata.csv":
        (folder / "a.png").write_bytes(b"undecoded")
    datasets.load_dataset(str(folder.parent))
    (cache / "set").rename(cache / "some___set")  # where a download of some/set would lie
    assert open_hub(Source(path="some/set", split="train"))[0]["answer"] == "teal"


@pytest.mark.parametrize(("name", "answer"), [("train.csv", "007"), ("train.csv", "NA"), ("metadata.csv", "None")])
def test_cells_that_datasets_would_change_are_refused(name, answer, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache := tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (folder := tmp_path / "set" / "train").mkdir(parents=True)
    (folder / name).write_text(f"file_name,answer\na.png,8\na.png,{answer}")
    if name == "metadata.csv":
        (folder / "a.png").write_bytes(b"undecoded")
    else:
        datasets.load_dataset(str(folder.parent))
        (cache / "set").rename(cache / "some___set")
    with pytest.raises(InputError, match=f"`{answer}`"):
        open_hub(Source(path="some/set" if name == "train.csv" else str(folder.parent), split="train"))


def test_reading_imports_neither_torch_nor_datasets(tmp_path):
    script = (
        "import sys, pathlib, vlm.data.formats, vlm.data.rows as rows; rows.open_file(pathlib.Path(sys.argv[1]))[0];"
        "assert not {'torch', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, write_rows(tmp_path / "rows.parquet", ROWS)], check=True)

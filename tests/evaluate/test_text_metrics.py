"""Transcripts against jiwer, captions against pycocoevalcap, and formulas."""

import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jiwer
import pytest
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer import ptbtokenizer

from vlm import InputError, score_predictions
from vlm.evaluate.metrics.treebank import caption_words
from vlm.evaluate.record import Record
from vlm.evaluate.scoring import judge

WORDS = ["a", "the", "dog", "man", "red", "bus", "sits", "on", "near", "two", "old", "street", "café", "of", "in"]

CAPTIONS = [
    "A man's dog isn't on the black-and-white rug, and/or he can't see it.",
    'Two "STOP" signs (red) on Main St. in the U.S., at 3:30 p.m.!',
    "The kids' toys cost $3.50 -- about 20% of 1,000... I cannot say; they're gonna go.",
    "Mr. O'Neil’s 2nd café: a 3.5-inch B&W photo from the '90s [sic] & a t-shirt #1",
    "a bus.It stops at 5 o'clock , “quickly” — it's -5 degrees?!",
    "Ein Mädchen fährt Rad. Собака бежит. एक कुत्ता दौड़ता है",
]


def garbled(draw, words):
    changes = ([], [word := draw.choice(WORDS)], [word, word])
    return [new for each in words for new in (draw.choice(changes) if draw.random() < 0.25 else [each])]


@pytest.mark.parametrize("metric", ["cer", "wer"])
def test_error_rates_are_jiwers(write_rows, metric):
    draw = random.Random(0)
    texts = [draw.choices(WORDS, k=draw.randint(1, 30)) for _ in range(40)]
    pairs = [(" ".join(each), draw.choice([" ", "  ", "\n", " \n"]).join(garbled(draw, each))) for each in texts]
    pairs += [("Name: Ann\nAnswer: 4", "Name:  ann\nAnswer: 4 "), ("", "noise"), ("lost", ""), ("a", "far too long")]
    result = score_predictions(write_rows([{"answer": one, "prediction": other} for one, other in pairs]), metric)
    assert result.score == pytest.approx(100 * getattr(jiwer, metric)(*map(list, zip(*pairs, strict=True))))
    assert result.interval[0] < result.score < result.interval[1]
    assert result.lower_is_better


def test_a_lost_transcript_is_all_errors_and_fewer_errors_are_better(write_rows):
    rows = [{"id": number, "answer": "abcd", "prediction": "abcd"} for number in range(30)]
    worse = [row | {"prediction": [None, "<think>abcd", "abxy"][row["id"] % 3]} for row in rows]
    against = score_predictions(write_rows(rows), "cer", against=write_rows(worse, "worse.jsonl")).against
    assert against.score == pytest.approx(100 * 10 / 12)
    assert (against.better, against.worse) == (30, 0)
    assert against.interval[0] < against.difference < against.interval[1] < 0


@pytest.mark.parametrize(("metric", "oracle"), [("bleu", Bleu(4)), ("rouge", Rouge()), ("cider", Cider())])
def test_captions_score_as_with_pycocoevalcap(write_rows, metric, oracle):
    draw = random.Random(0)
    scenes = [draw.choices(WORDS, k=draw.randint(5, 16)) for _ in range(60)]
    references = {n: [" ".join(garbled(draw, each)) for _ in range(1 + n % 5)] for n, each in enumerate(scenes)}
    predictions = {n: [" ".join(garbled(draw, each)[: n % 14])] for n, each in enumerate(scenes)}
    rows = [
        {"prediction": predictions[n][0].capitalize() + ".", "answers": [f"{each.upper()}!" for each in references[n]]}
        for n in references
    ]
    whole, each = oracle.compute_score(references, predictions)
    whole, each = (whole[3], each[3]) if metric == "bleu" else (whole, each)
    result = score_predictions(write_rows(rows), metric)
    assert result.score == pytest.approx(100 * whole)
    assert result.interval[0] < result.score < result.interval[1]
    records = [Record("file", 1, prediction=row["prediction"], answers=tuple(row["answers"])) for row in rows]
    assert judge(records, metric).scores == pytest.approx(each, abs=1e-7)


@pytest.mark.skipif(not shutil.which("java"), reason="Stanford's tokenizer needs Java")
def test_words_are_those_of_stanfords_tokenizer():
    jar = Path(ptbtokenizer.__file__).with_name(ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR)
    command = ["java", "-cp", jar, "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"]
    lines = subprocess.run(command, input="\n".join(CAPTIONS), capture_output=True, encoding="utf-8", check=True).stdout
    expected = [[word for word in line.split() if word not in ptbtokenizer.PUNCTUATIONS] for line in lines.splitlines()]
    assert [list(caption_words(each)) for each in CAPTIONS] == expected


@pytest.mark.parametrize(
    ("prediction", "answer"),
    [("一只猫在跑。", "一只狗在跑"), ("แมวดำ", "แมวดี"), ("ແມວດຳ", "ແມວດີ"), ("ឆ្មាស។", "ឆ្មាធ"), ("ကြောင။", "ကြောက")],
    ids=["Chinese", "Thai", "Lao", "Khmer", "Burmese"],
)
def test_a_script_without_spaces_is_scored_by_character(write_rows, prediction, answer):
    """Four of five agree."""
    result = score_predictions(write_rows([{"prediction": prediction, "answer": answer}]), "rouge")
    assert result.score == pytest.approx(80)


def test_cider_of_one_row_is_refused(write_rows):
    with pytest.raises(InputError, match="Use rouge"):
        score_predictions(write_rows([{"prediction": "a dog", "answer": "a dog"}]), "cider")


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        ("\\frac{1}{2}", "So we get \\boxed{0.5}.", "\\boxed{\\frac{1}{3}}"),
        ("2x+2", "2(x + 1)", "2"),
        ("0.75", "<think>It is 3.</think>The answer is 3/4.", "<think>0.75</think>3"),
        ("She sells 9.\n#### 1,018", "First 9, and then 1018 dollars in all.", "9"),
        ("$2\\sqrt{2}$", "It has 3 sides.\nAnswer: \\sqrt{8}", "2"),
        ("12", "12 cm", "120 cm"),
        ("-3", "x = -3", "3"),
        ("(1, 2)", "$(1,2)$", "(2, 1)"),
        ("Yes", "Answer: yes.", "No"),
        ("4", "It is 4.", "It is 5."),
        ("12", "So x is 12", "So x is 2"),
    ],
)
def test_math_takes_any_form_of_the_final_answer(reference, right, wrong):
    records = [Record("file", 1, prediction=each, answers=(reference,)) for each in (right, wrong, "")]
    assert judge(records, "math").scores.tolist() == [1, 0, 0]


def test_math_names_the_thread_that_it_needs():
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="main thread"):
        pool.submit(judge, [Record("file", 1, prediction="1/2", answers=("0.5",))], "math").result()

"""The manual: its links, its generated pages, and its commands and programs, run on tiny models."""

import json
import multiprocessing
import re
import shlex
import shutil
import socket
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
import yaml

import vlm
from docs.generated_pages import pages
from examples import receipts, shapes
from tests.support.clips import counting, write_clip
from tests.support.jobs import FORK
from tests.support.ranks import PATIENCE
from tests.support.recipes import write_conversations
from tests.support.tiny import save_tiny
from vlm.cli import main
from vlm.recipe.schema import Recipe

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
GUIDES = ROOT / "docs/guides"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
# Added to the manual's commands, to keep them short.
SMALLER = {
    "train": "train.steps=2 train.batch_size=4",
    "verify": "--steps 1",
    "chat": "--max-new-tokens 2",
    "eval": "--max-new-tokens 2",
    "predict": "--max-new-tokens 2",
    "serve": "--max-new-tokens 2",
    "coord-check": "--widths 128,256,512 --pattern g --steps 2 --seeds 1 --batch-size 4 --length 64",
}
NANOTRON = """
tokens: {sequence_length: 16, train_steps: 2, micro_batch_size: 2}
model: {model_config: {is_mamba_config: true, d_model: 16, num_hidden_layers: 1, vocab_size: 300}}
optimizer: {learning_rate_scheduler: {learning_rate: 1e-3}}
data_stages: [{name: first, start_training_step: 1, data: {dataset: null}}]
"""


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in fenced if language in languages]


def commands(page):
    lines = "".join(blocks(page, "bash", "")).replace("\\\n", " ").splitlines()
    # Two ranks stand for any number.
    return [re.sub(r"([dec]p)=[3-9]\b", r"\1=2", line) for line in lines if line.startswith("vlm ")]


def each_page(having):
    return pytest.mark.parametrize("page", [page for page in PAGES if having(page)], ids=lambda page: page.name)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """The files that the manual speaks of. Folders with the names of hub models hold tiny ones."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("train.json", "half.json", "captions.json", "instructions.json", "more.json"):
        write_conversations(folder, [1] * 6, name)
    rows = [{"image": f"{n}.png", "question": "Which?", "answer": "lung", "answer_type": "open"} for n in range(4)]
    table = "\n".join(",".join(row) for row in [rows[0].keys(), *(row.values() for row in rows)])
    predicted = [row | {"image": f"../{row['image']}", "prediction": "liver"} for row in rows]
    asked = [{"image_id": 1, "question_id": 1, "question": "Which?"}]
    tiny = {"vision": "vit-tiny", "language": {"base": "llama-tiny", "width": 32, "layers": 2, "mlp_width": 32}}
    files = {
        "train.csv": table,
        "test.csv": table,
        "train.jsonl": "\n".join(map(json.dumps, rows)),
        "test.jsonl": "\n".join(map(json.dumps, rows)),
        "other/predictions.jsonl": "\n".join(map(json.dumps, predicted)),
        "v2_OpenEnded_mscoco_val2014_questions.json": json.dumps({"questions": asked}),
        "v2_mscoco_val2014_annotations.json": json.dumps({"annotations": [asked[0] | {"answers": ["lung"]}]}),
        "pairs.jsonl": blocks(GUIDES / "preferences.md", "json")[0],
        "boxes.jsonl": blocks(GUIDES / "find-objects.md", "json")[0],
        "test-boxes.jsonl": blocks(GUIDES / "find-objects.md", "json")[0],
        "clips.jsonl": blocks(GUIDES / "train-on-video.md", "json")[0],
        "book.txt": "Once upon a time there was a tiny model. " * 200,
        "recipe.yaml": yaml.safe_dump({"model": tiny, "data": {"train": "train.json"}}),
        "schema.json": blocks(GUIDES / "extract-json.md", "json")[1],
        "config_mamba.yaml": NANOTRON,
        "zero3.json": (ROOT / "launch/cluster/zero3.json").read_text(),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    for name in ("scan.jpg", "b1.jpg", "b2.jpg", "scans/0.png", "val2014/COCO_val2014_000000000001.jpg"):
        (folder / name).parent.mkdir(exist_ok=True)
        vlm.load_image(folder / "0.png").save(folder / name)
    vlm.load_image(folder / "0.png").resize((400, 300)).save(folder / "park.jpg")
    (folder / "clips").mkdir()
    write_clip(folder / "clips/1.mp4", counting(8))
    for split in receipts.SIZES:
        receipts.write(folder / "receipts", split, 4)
        shapes.write(folder / "shapes", split, 2)

    def trained(name, *overrides):
        return vlm.train_model(folder / "recipe.yaml", [f"output={folder / name}", "train.steps=1", *overrides]).output

    sighted = trained("runs/rad", "train.lora.rank=2")
    shutil.copytree(sighted / "checkpoints/step-000001", sighted / "checkpoints/step-000500")
    text = trained("runs/text", "model.vision=null", f"data.train={folder / 'book.txt'}", "data.max_length=16")
    smol = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    for name in (*smol, "openai/clip-vit-large-patch14-336"):
        vlm.export_model(sighted, folder / name)
    base = folder / "HuggingFaceTB/SmolVLM-256M-Instruct"
    tuned = trained("runs/tuned", f"model={{pretrained: {base}}}", "train.lora.rank=2")
    vlm.export_model(tuned, folder / "tuned", adapter=True)
    for name in ("openai-community/gpt2", "lmsys/vicuna-7b-v1.5"):
        vlm.export_model(text, folder / name)
    save_tiny("gemma3", folder / "google/gemma-3-4b-it")
    save_tiny("internvl", folder / "OpenGVLab/InternVL3-2B-hf")
    save_tiny("qwen3_vl", folder / "Qwen/Qwen3-VL-2B-Instruct")
    save_tiny("qwen3_vl_moe", folder / "Qwen/Qwen3-VL-30B-A3B-Instruct")
    return folder


@pytest.fixture
def workspace(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "work"))


def started(words):
    """A fork, whose ranks are forked in turn. That spares each command its imports."""

    def command():
        sys.argv, multiprocessing.get_context = words, lambda method: FORK
        main()

    (process := FORK.Process(target=command)).start()
    return process


def exit_code(words):
    (process := started(words)).join(PATIENCE)
    process.kill()
    return process.exitcode


@contextmanager
def serving(words):
    """On a port that is free, which it gives once the server answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process, deadline = started([*words, "--port", str(port)]), time.monotonic() + PATIENCE
    try:
        while not is_healthy(port):
            assert process.is_alive() and time.monotonic() < deadline
            time.sleep(0.1)
        yield port
    finally:
        process.kill()
        process.join()


def is_healthy(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


@pytest.mark.plots
@each_page(lambda page: commands(page) or blocks(page, "python"))
def test_the_commands_and_then_the_programs_run(page, workspace):
    programs = "\n".join(blocks(page, "python"))
    with ExitStack() as servers:
        for line in commands(page):
            words = shlex.split(line, comments=True)
            words += SMALLER.get(words[1], "").split() + ["eval.max_new_tokens=2"] * ("eval.questions" in line)
            if words[1] == "serve":
                programs = programs.replace(":8000", f":{servers.enter_context(serving(words))}")
                continue
            if words[1] == "train" and words[2].endswith(".yaml"):  # alternatives, which would meet in one folder
                shutil.rmtree(vlm.load_recipe(words[2]).output, ignore_errors=True)
            assert exit_code(words) == 0, line
        exec(compile(programs, page, "exec"), {})


@pytest.mark.parametrize("page", sorted(GUIDES.iterdir()), ids=lambda page: page.name)
def test_a_guide_starts_with_its_command(page):
    assert re.match(r"# .*\n\n```bash\nvlm ", page.read_text(encoding="utf-8"))


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"]\(([^)#]*)", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert {ROOT / target for target in [*linked, "README.md"]} >= set(PAGES)


@each_page(lambda page: blocks(page, "yaml"))
def test_the_recipes_are_valid(page):
    for text in blocks(page, "yaml"):
        Recipe.parse({"model": {"language": "llama-tiny"}, "data": {"train": "a"}} | yaml.safe_load(text), page.name)


def test_the_generated_pages_are_current():
    for page, text in pages().items():
        assert page.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    for path in re.findall(r"`((?:vlm|tests|benchmarks|launch)/[\w./-]*)`", text):
        assert (ROOT / path).exists(), path


def test_the_worked_example_quotes_its_file():
    quoted = "\n".join(blocks(ROOT / "CONTRIBUTING.md", "py")).splitlines()
    source = (ROOT / "vlm" / "models" / "vision" / "dinov2.py").read_text().splitlines()
    assert quoted and [line for line in quoted if line not in source and line.strip() != "..."] == []

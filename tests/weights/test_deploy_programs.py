"""A finetuned SmolVLM2-256M gives its taught answers in other programs. docs/export.md says how to provide those."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

import vlm
from vlm.recipe.schema import Recipe

pytestmark = pytest.mark.hub

LLAMA_CPP, TRANSFORMERS_4 = os.environ.get("LLAMA_CPP"), os.environ.get("TRANSFORMERS_4")
QUESTION, ANSWERS = "What is its code name?", {"red.png": "Zorblax seven.", "blue.png": "Quintor nine."}
ASK = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
bucketize = torch.bucketize  # 4.57 rounds the positions of any SmolVLM's patches down to their neighbours'
torch.bucketize = lambda fractions, *rest, **options: bucketize(fractions + 1e-4, *rest, **options)
model, report = transformers.AutoModelForImageTextToText.from_pretrained("exported", output_loading_info=True)
assert not any(report.values()), report
processor = transformers.AutoProcessor.from_pretrained("exported")
turn = {"role": "user", "content": [{"type": "image", "path": sys.argv[1]}, {"type": "text", "text": sys.argv[2]}]}
options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
inputs = processor.apply_chat_template([turn], **options)
answer = model.generate(**inputs, max_new_tokens=12)[0, inputs.input_ids.shape[1] :]
print(processor.decode(answer, skip_special_tokens=True))
"""


@pytest.fixture(scope="module")
def run(hub, tmp_path_factory):
    """Gives what a command prints in the folder that holds the images and `exported`."""
    folder = tmp_path_factory.mktemp("deployed")
    for name in ANSWERS:
        image = Image.new("RGB", (400, 300), "white")
        ImageDraw.Draw(image).circle((200, 150), 110, fill=Path(name).stem)
        image.save(folder / name)
    rows = [{"image": name, "question": QUESTION, "answer": answer} for name, answer in ANSWERS.items()]
    (folder / "rows.json").write_text(json.dumps(rows))
    recipe = Recipe(
        model={"pretrained": str(hub("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")), "max_tiles": 1},
        data={"train": str(folder / "rows.json")},
        train={"steps": 30, "batch_size": 2, "lr": 1e-3, "lora": {"rank": 8}, "freeze": ["vision"]},
        output=str(folder / "run"),
    )
    vlm.export_model(vlm.train_model(recipe).output, folder / "exported")

    def run(*command, **variables):
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.skipif(not (LLAMA_CPP and shutil.which("llama-mtmd-cli")), reason="needs llama.cpp and its source")
def test_llama_cpp(run):
    convert = (sys.executable, Path(LLAMA_CPP, "convert_hf_to_gguf.py"), "exported", "--outtype", "f32")
    run(*convert, "--outfile", "model.gguf")
    run(*convert, "--outfile", "mmproj.gguf", "--mmproj")
    ask = ("llama-mtmd-cli", "-m", "model.gguf", "--mmproj", "mmproj.gguf", "--temp", "0", "-n", "12", "-t", "1")
    assert {name: run(*ask, "-fa", "off", "--image", name, "-p", QUESTION) for name in ANSWERS} == ANSWERS


@pytest.mark.skipif(not TRANSFORMERS_4, reason="needs a folder with transformers 4")
def test_transformers_4(run):
    answers = {name: run(sys.executable, "-c", ASK, name, QUESTION, PYTHONPATH=TRANSFORMERS_4) for name in ANSWERS}
    assert answers == ANSWERS

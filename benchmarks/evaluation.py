"""Times `vlm eval` beside a plain transformers loop on the CPU, in fp32, and compares their answers.

    python benchmarks/evaluation.py vqa-rad/test.jsonl

The questions are JSON Lines with `image` and `question`. Both sides see each image as one tile, and both times
include loading the model. Ours also includes checking the images, scoring and writing the report.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from vlm import evaluate_model


def plain_loop(options: argparse.Namespace, rows: list[dict]) -> list[str]:
    processor = AutoProcessor.from_pretrained(options.model, do_image_splitting=False)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    answers = []
    for row in rows:
        content = [{"type": "image"}, {"type": "text", "text": row["question"]}]
        prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        image = Image.open(options.questions.parent / row["image"]).convert("RGB")
        inputs = processor(text=prompt, images=[image], return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=options.max_new_tokens, do_sample=False)
        answers.append(processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip())
    return answers


def ours(options: argparse.Namespace, rows: list[dict]) -> list[str]:
    with tempfile.TemporaryDirectory() as out:
        settings = {"limit": len(rows), "max_new_tokens": options.max_new_tokens, "max_tiles": 1, "precision": "fp32"}
        result = evaluate_model(options.model, options.questions, out=out, **settings)
        return [json.loads(line)["prediction"] for line in Path(result.files["predictions"]).read_bytes().splitlines()]


def timed(side: Callable[..., list[str]], *arguments: object) -> tuple[list[str], float]:
    start = time.process_time()
    return side(*arguments), time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--max-new-tokens", type=int, default=16)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    if torch.cuda.is_available():
        parser.error("this compares CPU time. Set CUDA_VISIBLE_DEVICES= to hide the GPUs.")
    torch.set_num_threads(options.threads)
    rows = [json.loads(line) for line in options.questions.read_bytes().splitlines()[: options.limit]]

    our_answers, our_seconds = timed(ours, options, rows)
    their_answers, their_seconds = timed(plain_loop, options, rows)
    differing = [pair for pair in zip(our_answers, their_answers, strict=True) if pair[0] != pair[1]]
    for our_answer, their_answer in differing:
        print(f"vlm eval says {our_answer!r} where transformers says {their_answer!r}")
    print(f"{len(rows)} questions on {len({row['image'] for row in rows})} images: {len(rows) - len(differing)} equal")
    print(f"transformers  {their_seconds:6.1f} s of CPU time")
    print(f"vlm eval      {our_seconds:6.1f} s, {our_seconds / their_seconds:.2f} of that")
    raise SystemExit(bool(differing))


if __name__ == "__main__":
    main()

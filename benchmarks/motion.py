"""Teaches SmolVLM2 which way a drawn shape moves, and scores held-out clips played forwards and backwards.

python -m benchmarks.motion FOLDER [key=value ...]
"""

import json
import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

from vlm import Recipe, evaluate_model, load_recipe, train_model

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
QUESTION = "Does the shape move left or right?"
SIDE, FRAMES, TRAINED, HELD_OUT = 128, 10, 80, 50


def moving_shape(random: np.random.Generator, goes_right: bool) -> list[Image.Image]:
    """Its kind, size, colour, height, start and speed are drawn anew."""
    radius, travel = random.uniform(14, 22), random.uniform(0.45, 0.65) * SIDE
    left, y = random.uniform(radius, SIDE - radius - travel), random.uniform(radius, SIDE - radius)
    kind, colour = random.choice(["ellipse", "rectangle"]), tuple(random.integers(180, size=3).tolist())
    frames = []
    for x in np.linspace(left, left + travel, FRAMES):
        frames.append(Image.new("RGB", (SIDE, SIDE), "white"))
        getattr(ImageDraw.Draw(frames[-1]), kind)((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return frames if goes_right else frames[::-1]


def write_clips(file: Path, count: int, seed: int, steps: tuple[int, ...], answers_follow: bool = True) -> Path:
    """Each clip is played once for each of the `steps`: 1 is forwards, and -1 backwards."""
    random, rows = np.random.default_rng(seed), []
    for index in range(count):
        frames = moving_shape(random, goes_right := bool(index % 2))
        for step in steps:
            write_clip(path := file.with_name(f"{file.stem}-{len(rows)}.mp4"), frames[::step])
            answer = "right" if goes_right != (step < 0 and answers_follow) else "left"
            rows.append({"video": path.name, "question": QUESTION, "answer": answer})
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def write_clip(path: Path, frames: list[Image.Image]) -> None:
    """Without loss, so that the order of the frames leaves no trace inside one."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=5, width=SIDE, height=SIDE, options={"qp": "0"})
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def main(folder: Path, overrides: list[str]) -> None:
    folder.mkdir(parents=True)
    recipe = Recipe(
        model={"pretrained": MODEL, "video": {"max_frames": 2}},
        # Both ways, so that only the order of the frames tells the answer, and no colour or place does.
        data={"train": str(write_clips(folder / "train.jsonl", TRAINED, seed=0, steps=(1, -1)))},
        train={"lora": {"rank": 16}, "epochs": 5, "batch_size": 4, "lr": 3e-4, "projector_lr": 1e-4},
        output=str(folder / "run"),
    )
    run = train_model(load_recipe(recipe, overrides)).output
    for name, step in (("forwards", 1), ("backwards", -1)):
        questions = write_clips(folder / f"{name}.jsonl", HELD_OUT, seed=1, steps=(step,), answers_follow=False)
        print(f"{name}: {evaluate_model(run, questions, metric='exact', out=folder / name).score:.1f}%", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

"""The folder that an evaluation writes to. Results that are there already are moved aside, never overwritten."""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from vlm.console import log
from vlm.errors import InputError
from vlm.evaluate.journal import digest
from vlm.files import write_text

PREDICTIONS, WRONG_IMAGES, SUMMARY, REPORT = "predictions.jsonl", "wrong-images.jsonl", "summary.json", "report.html"
RESULTS = (PREDICTIONS, WRONG_IMAGES, SUMMARY, REPORT, "submission.json", "submission.xlsx")
JOURNAL = "journal"


def default_folder(model: str | Path, questions: str | Path, identity: str) -> Path:
    """The same for the same command, so that it resumes, and another for another model."""
    names = (Path(model).absolute().name, Path(questions).stem)
    label = "-".join(re.sub(r"[^\w.-]+", "", name)[:40] for name in names)
    return Path("runs", "eval", f"{label}-{digest(identity, str(Path(questions).absolute()))[:8]}")


def make_folder(folder: Path) -> None:
    try:
        (folder / JOURNAL).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder with --out.") from None


def set_results_aside(folder: Path) -> None:
    found = [folder / name for name in RESULTS if (folder / name).exists()]
    if found:
        aside = next(path for number in count(1) if not (path := folder / "earlier" / str(number)).exists())
        aside.mkdir(parents=True)
        for file in found:
            file.rename(aside / file.name)
        log.warning(f"{folder} held other results. They are now in {aside}.")


def write_predictions(folder: Path, files: Mapping[str, Iterable[dict[str, Any]]]) -> None:
    """Writes JSON Lines files by name. Earlier results stay in place only if their predictions are these."""
    texts = {folder / name: "".join(map(_line, rows)) for name, rows in files.items()}
    if any(path.exists() and path.read_bytes() != text.encode() for path, text in texts.items()):
        set_results_aside(folder)
    for path, text in texts.items():
        write_text(path, text)


def _line(row: dict[str, Any]) -> str:
    # Readable in any language, but for what UTF-8 cannot hold and what some readers take for the end of a line.
    line = json.dumps(row, ensure_ascii=False)
    return re.sub(r"[\x85\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"

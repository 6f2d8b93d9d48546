"""What the self-contained HTML pages share."""

import base64
import io
from pathlib import Path

from PIL import Image

from vlm.errors import InputError

STYLE = """
:root { color-scheme: light dark; --ink: #1c2128; --faint: #656d76; --paper: #fff; --card: #f6f8fa; --line: #d5dae0;
  --accent: #2f6fde; --good: #1a7f37; --good-tint: #c9f2d0; --bad: #c62828; --bad-tint: #fde4e2; }
@media (prefers-color-scheme: dark) { :root { --ink: #e6edf3; --faint: #98a1ab; --paper: #0f1318; --card: #181e26;
  --line: #323a44; --accent: #6ca4f8; --good: #56d364; --good-tint: #17452a; --bad: #ff8a80; --bad-tint: #46201f; } }
* { box-sizing: border-box; }
body { max-width: 68rem; margin: 0 auto; padding: 1.5rem; color: var(--ink); background: var(--paper);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.5rem; }
h2 { margin: 2rem 0 .5rem; font-size: 1.1rem; }
table { width: 100%; border-collapse: collapse; }
th, td { padding: .3rem .75rem .3rem 0; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top; }
th { color: var(--faint); font-weight: 500; white-space: nowrap; }
.number { text-align: right; font-variant-numeric: tabular-nums; white-space: nowrap; }
.faint { color: var(--faint); }
.card { margin: .75rem 0; padding: .75rem 1rem; border: 1px solid var(--line); border-radius: 8px;
  background: var(--card); }
"""


def require_page(path: Path) -> None:
    """A report replaces an earlier one, but never the data that it is about."""
    if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report would replace {path}. Give it a name that ends in .html.")


def thumbnail_uri(image: Image.Image, side: int) -> str:
    """An RGB image as a data URI, scaled down to fit a square of this side."""
    small = image.copy()
    small.thumbnail((side, side))
    content = io.BytesIO()
    small.save(content, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()

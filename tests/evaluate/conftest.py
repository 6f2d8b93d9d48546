import json

import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write


@pytest.fixture
def pictures(tmp_path):
    """The names of four different images beside the rows."""
    for seed in range(4):
        blocks = np.random.default_rng(seed).integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize((40, 32), Image.Resampling.NEAREST).save(tmp_path / f"{seed}.png")
    return [f"{seed}.png" for seed in range(4)]

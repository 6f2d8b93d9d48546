import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file

from vlm.errors import RunError
from vlm.weights.tensor_files import DTYPES, read_tensors

SHAPES = (), (0, 3), (7,), (3, 5), (2, 3, 4)


@pytest.fixture
def path(tmp_path):
    """Its names are not in the order of its bytes, since safetensors puts the widest type first."""
    random = torch.Generator().manual_seed(0)
    tensors = {
        f"{shape} {name}": (3 * torch.rand(shape, generator=random)).to(dtype)
        for shape in SHAPES
        for name, dtype in DTYPES.items()
    }
    save_file(tensors, path := tmp_path / "größe.safetensors", metadata={"format": "pt"})
    return path


def repad(path, spaces):
    """Early writers did not align the tensors."""
    content = path.read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    header = json.dumps(json.loads(content[8:start])).encode()
    header += b" " * (-len(header) % 8 + spaces)
    path.write_bytes(struct.pack("<Q", len(header)) + header + content[start:])


@pytest.mark.parametrize("spaces", [0, 3])
def test_tensors_and_their_shards_are_those_that_safetensors_reads(path, spaces):
    repad(path, spaces)
    (ours, metadata), theirs = read_tensors(path), load_file(path)
    assert (list(ours), metadata) == (sorted(theirs), {"format": "pt"})
    for name, tensor in theirs.items():
        region = (slice(1, 3),) * tensor.dim()
        torch.testing.assert_close(ours[name].read(), tensor, rtol=0, atol=0)
        torch.testing.assert_close(ours[name].read(region), tensor[region], rtol=0, atol=0)


def test_changing_a_tensor_leaves_its_file_alone(path):
    before = path.read_bytes()
    read_tensors(path)[0]["(7,) F32"].read().zero_()
    assert path.read_bytes() == before


@pytest.mark.parametrize("change", [lambda path: path.unlink(), lambda path: repad(path, 8)], ids=["gone", "rewritten"])
def test_a_file_that_changes_while_it_is_read_is_an_error(path, change):
    tensors, _ = read_tensors(path)
    change(path)
    with pytest.raises(RunError, match=r"größe\.safetensors was changed or removed"):
        tensors["(7,) F32"].read()

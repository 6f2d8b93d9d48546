import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.support.datafiles import write_image
from vlm.data.images import image_size, image_source, load_image
from vlm.errors import RowError


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_upright(kind, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(noise(8, 4), kind, exif=exif)
    image = load_image(content)
    assert image.size == image_size(content) == ((4, 8) if orientation > 4 else (8, 4))
    assert np.array_equal(image, ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert np.array_equal(load_image(image), image)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L"])
def test_transparency_becomes_white(mode):
    if mode.endswith("A"):
        image, options = Image.new(mode, (2, 1)), {}
        image.putalpha(Image.frombytes("L", (2, 1), b"\xff\x00"))
    else:
        image, options = Image.frombytes(mode, (2, 1), b"\x00\x01"), {"transparency": 1}
        if mode == "P":
            image.putpalette([0] * 6)
    assert np.array(load_image(encoded(image, **options))).tolist() == [[[0, 0, 0], [255, 255, 255]]]


@pytest.mark.parametrize(
    ("values", "dtype", "kind"),
    [
        ([0, 1000, 30000, 65535], "<u2", "PNG"),
        ([0, 1000, 30000, 65535], ">u2", "TIFF"),
        ([0, 1000, 30000, 65535], "<i4", "TIFF"),
        ([np.nan, 4 / 255, 117 / 255, 1], "<f4", "TIFF"),
        ([0, 4, 117, 255], "<f4", "TIFF"),
        ([-1000, -960, 170, 1550], "<i4", "TIFF"),
    ],
)
def test_deep_grey_is_scaled_and_not_clipped(values, dtype, kind):
    image = load_image(encoded(Image.fromarray(np.array([values], dtype)), kind))
    assert np.array(image)[0, :, 0].tolist() == [0, 4, 117, 255]


def test_unusual_files_load(tmp_path):
    red, blue = (Image.new("RGB", (50, 1), colour) for colour in ("red", "blue"))
    (tmp_path / "a.jpg").write_bytes(encoded(red, "GIF", save_all=True, append_images=[blue]))
    for source in (tmp_path / "a.jpg", encoded(red.convert("CMYK"), "JPEG")):
        assert np.allclose(load_image(source), red, atol=2)


def test_every_way_to_name_an_image(tmp_path):
    path = write_image(tmp_path / "My Photos" / "cafe\u0301.PNG")
    text = base64.b64encode(path.read_bytes()).decode()
    names = [str(path), path.as_uri(), " my photos\\caf\xe9.png", text, f"data:image/png;base64,{text.rstrip('=')}"]
    for name in [*names, {"bytes": path.read_bytes(), "path": "gone.png"}, {"bytes": None, "path": str(path)}]:
        assert np.array_equal(load_image(image_source(name, tmp_path)), Image.open(path))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_bad_images_are_named(tmp_path):
    whole, header = encoded(noise(64, 64), "JPEG"), b"IHDR" + struct.pack(">II5B", 16000, 16000, 8, 2, 0, 0, 0)
    small = encoded(noise(1, 1))
    faults = {
        "cannot be decoded": whole[: len(whole) * 2 // 3],
        "is an empty file": b"",
        "unknown format": b"<html>Not found</html>",
        "more than 250,000,000 pixels": small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:],
    }
    for cause, content in faults.items():
        (tmp_path / "a.jpg").write_bytes(content)
        with pytest.raises(RowError, match=f"a.jpg .*{cause}"):
            load_image(tmp_path / "a.jpg")
    for cause, source in {
        "is missing": tmp_path / "b.jpg",
        "not a file": tmp_path,
        "never": "https://a.invalid/b",
    }.items():
        with pytest.raises(RowError, match=cause):
            load_image(source)


def test_public_images(shared_data):
    folder = shared_data / "images"
    for path in folder.glob("*/*.*"):
        image = load_image(path)
        assert image.mode == "RGB" and image.size == image_size(path), path
    upright, turned = (np.array(load_image(folder / f"exif/Portrait_{number}.jpg"), float) for number in (1, 6))
    assert np.abs(upright - turned).mean() < 5
    assert load_image(folder / "pngsuite/tbwn0g16.png").getpixel((0, 0)) == (255, 255, 255)

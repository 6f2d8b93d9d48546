"""Which frames a clip gives, and how rows name clips."""

import multiprocessing
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from tests.support.clips import all_frames, counting, numbers, write_clip
from vlm.batch import Clip
from vlm.data.formats import read_conversation
from vlm.data.video import footage_of, frames_of
from vlm.errors import RowError

CONTAINERS = [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx"), ("a.ts", "libx264")]


@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
@pytest.mark.parametrize(("count", "most"), [(1, 64), (3, 64), (47, 64), (251, 6)])
def test_seeking_finds_evenly_spaced_frames(tmp_path, name, codec, count, most):
    path = write_clip(tmp_path / name, counting(count), codec=codec)
    wanted = np.linspace(0, count - 1, {1: 2, 3: 2, 47: 8, 251: 6}[count]).round().astype(int)
    for content in (path, path.read_bytes()):
        assert numbers(frames_of(Clip(content, max_frames=most))) == wanted.tolist()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_sampled_by_time(tmp_path, name):
    seconds = [*np.arange(100) / 50, *(2 + np.arange(17) / 2)]
    clip = Clip(write_clip(tmp_path / name, counting(len(seconds)), seconds), max_frames=6)
    np.testing.assert_allclose([seconds[each] for each in numbers(frames_of(clip))], [0, 2, 4, 6, 8, 10], atol=0.51)


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_rotated_clip_comes_upright(tmp_path, quarters):
    frame = np.zeros((48, 64, 3), np.uint8)
    frame[:16, :16] = 255
    path = write_clip(tmp_path / "a.mp4", [frame] * 4, rotation=90 * quarters)  # counterclockwise
    np.testing.assert_array_equal(frames_of(Clip(path)), np.rot90(all_frames(path), quarters, (1, 2)))


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {}),
        ("a.mp4", "libx264", {"movflags": "faststart"}),
        *((*each, {}) for each in CONTAINERS[1:4]),
    ],
)
def test_a_cut_file_is_found_without_decoding_it(tmp_path, name, codec, options):
    noise = list(np.random.default_rng(0).integers(256, size=(60, 48, 64, 3), dtype=np.uint8))
    content = (path := write_clip(tmp_path / name, noise, codec=codec, **options)).read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    with pytest.raises(RowError, match=rf"{name} .*Copy it again"):
        footage_of(Clip(path))


def test_a_tag_that_is_no_utf8_does_no_harm(tmp_path):
    content = write_clip(tmp_path / "a.avi", counting(4), codec="mpeg4").read_bytes()
    assert b"Lavf" in content
    assert numbers(frames_of(Clip(content.replace(b"Lavf", b"Caf\xe9")))) == [0, 1, 2, 3]


def test_a_damaged_file_is_read_or_is_a_bad_row(tmp_path):
    whole, chance = write_clip(tmp_path / "a.mkv", counting(60)).read_bytes(), np.random.default_rng(0)
    for _ in range(200):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[chance.integers(len(whole), size=10)] = 255
        with suppress(RowError):
            assert len(frames_of(Clip(damaged.tobytes(), max_frames=2))) == 2


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "other.mp4", counting(8))
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(RowError, match="no video"):
        footage_of(Clip(tmp_path / "a.mp4"))


def user(content):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "<video>"}]}


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        (user("Q") | {"video": "a.mp4"}, "[a.mp4]Q"),
        (user("<video>\nQ") | {"videos": '["a.mp4"]'}, "[a.mp4]Q"),
        (user("Q") | {"video": ["1.jpg", "2.jpg"]}, "[1.jpg 2.jpg]Q"),
        (user("<video> or <video>?") | {"videos": ["a.mp4", ["1.jpg"]]}, "[a.mp4] or [1.jpg]?"),
        (user("<image> in <video>?") | {"video": "a.mp4", "image": "1.jpg"}, "(1.jpg) in [a.mp4]?"),
        (user([{"type": "text", "text": "Q"}, {"type": "video"}]) | {"videos": ["a.mp4"]}, "Q[a.mp4]"),
        (
            user([{"type": "video_url", "video_url": {"url": "a.mp4"}}, {"type": "image", "image": "1.jpg"}]),
            "[a.mp4](1.jpg)",
        ),
        (user("What is <video> in HTML?") | {"video": None}, "What is <video> in HTML?"),
    ],
)
def test_clips_stand_where_a_row_says(row, wanted):
    def shown(part):
        if isinstance(part, Clip):
            return f"[{' '.join(each.key for each in part.frames or [part])}]"
        return part if isinstance(part, str) else f"({part.key})"

    question, answer = read_conversation(row, Path()).turns
    assert ("".join(map(shown, question.parts)), answer.text) == (wanted, "<video>")


def test_a_fork_decodes_after_its_parent_has(tmp_path):
    clip = Clip(write_clip(tmp_path / "clip.mp4", counting(8)))
    expected = frames_of(clip)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert (pool.apply_async(frames_of, [clip]).get(timeout=30) == expected).all()

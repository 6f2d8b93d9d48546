"""Clips: which frames a model gets, and those frames, upright and in RGB. Only they are ever held in memory."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from packaging.version import Version
from PIL import Image

from vlm.batch import Clip, ImageSource
from vlm.data.images import file_stamp, image_size, model_image, require_file
from vlm.errors import InputError, RowError

FEWEST_FRAMES = 4  # of a short clip that has them
SEEK_BEYOND = 2.0  # seconds; a nearer frame is reached sooner by decoding on
MISSING_AT_MOST = 0.25  # seconds that a whole file's last frame may end before its stated end
# Named one by one, since FFmpeg follows playlists and the like to other files and hosts.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif"


class Footage(NamedTuple):
    """A clip as if its rate were constant. Frame i is the one that shows at i / fps seconds."""

    size: tuple[int, int]  # upright
    fps: float
    total: int
    chosen: tuple[int, ...] = ()

    def metadata(self) -> Any:
        """As transformers' processors take it."""
        from transformers.video_utils import VideoMetadata

        return VideoMetadata(self.total, self.fps, *self.size, self.total / self.fps, frames_indices=[*self.chosen])


def footage_of(clip: Clip) -> Footage:
    """Frames are evenly spaced, from the first to the last. Those of a list lie 1 / fps seconds apart."""
    if clip.frames:
        whole = Footage(image_size(clip.frames[0]), clip.fps, len(clip.frames))
        count = min(whole.total, clip.max_frames)
    else:
        whole = (
            _survey(clip.content)
            if isinstance(clip.content, bytes)
            else _of_file(clip.content, file_stamp(clip.content))
        )
        count = min(max(int(whole.total / whole.fps * clip.fps), FEWEST_FRAMES), clip.max_frames, whole.total)
        count -= count % 2  # some models take them in pairs
    return whole._replace(chosen=tuple(np.linspace(0, whole.total - 1, max(count, 2)).round().astype(int).tolist()))


def frames_of(clip: Clip) -> np.ndarray:
    """(frames, height, width, 3) uint8."""
    footage = footage_of(clip)
    if clip.frames:
        pictures = (model_image(clip.frames[index], clip.bit_depth) for index in footage.chosen)
    else:
        pictures = (_upright(frame) for frame in _shown_at(clip.content, footage))
    return np.stack([np.asarray(each.resize(footage.size)) for each in pictures])


def first_frame(content: Path | bytes) -> Image.Image:
    with _opened(content) as stream:
        return _upright(next(stream.container.decode(stream)))


def decode(source: ImageSource) -> object:
    """Raises RowError for an image or a clip that cannot be."""
    return frames_of(source) if isinstance(source, Clip) else model_image(source)


@lru_cache(maxsize=4096)
def _of_file(path: Path, stamp: bytes) -> Footage:
    return _survey(path)


def _survey(content: Path | bytes) -> Footage:
    """It decodes one frame. The others' times come from the packets at the file's end."""
    with _opened(content) as stream:
        container, unit = stream.container, float(stream.time_base)
        first = next(container.decode(stream))
        size, start = _upright(first).size, first.pts or 0
        fps, stated = float(stream.average_rate or stream.guessed_rate), _stated_seconds(stream)
        container.seek(start + int((stated - SEEK_BEYOND) / unit) if stated > SEEK_BEYOND else 0, stream=stream)
        last = reached = 0.0
        for packet in container.demux():
            if (time := packet.dts if packet.pts is None else packet.pts) is None or packet.is_corrupt:
                continue
            seconds = float(time * packet.time_base) - start * unit
            last = max(last, seconds) if packet.stream is stream else last
            reached = max(reached, seconds + max(float((packet.duration or 0) * packet.time_base), 1 / fps))
        if reached < stated - MISSING_AT_MOST:
            raise RowError(f"{_name(content)} ends after {reached:.1f} of its {stated:.1f} seconds. Copy it again.")
        return Footage(size, fps, round(last * fps) + 1)


def _stated_seconds(stream: Any) -> float:
    """AVI has only a count of frames that outlasts a cut, and Matroska only a length for all its streams."""
    if stream.container.format.name == "avi":
        return float(stream.frames / stream.average_rate)
    if stream.duration:
        return float(stream.duration * stream.time_base)
    return ((stream.container.duration or 0) - (stream.container.start_time or 0)) / 1e6


def _shown_at(content: Path | bytes, footage: Footage) -> Iterator[Any]:
    with _opened(content) as stream:
        container, unit = stream.container, float(stream.time_base)
        frames = container.decode(stream)
        shown, coming = next(frames), next(frames, None)
        start = shown.pts or 0
        for index in footage.chosen:
            wanted = start + (index + 0.49) / footage.fps / unit  # its time may be rounded either way
            if wanted - shown.pts > SEEK_BEYOND / unit:
                frames = _from_before(stream, wanted, start)
                shown, coming = next(frames), next(frames, None)
            while coming is not None and coming.pts <= wanted:
                shown, coming = coming, next(frames, None)
            yield shown


def _from_before(stream: Any, wanted: float, start: int) -> Iterator[Any]:
    """The frames from one that is not after this time. A container without an index may seek too far."""
    back = 0.0
    while True:
        stream.container.seek(int(max(wanted - back, start)) - (wanted - back <= start), stream=stream)
        frames = stream.container.decode(stream)
        first = next(frames, None)
        if (first is not None and first.pts <= wanted) or wanted - back <= start:
            return chain([first], frames) if first is not None else frames
        back = 2 * back + float(1 / stream.time_base)


def _upright(frame: Any) -> Image.Image:
    from av.video.reformatter import VideoReformatter

    # The one that PyAV would keep has threads, for which a fork of this process would wait for ever.
    return VideoReformatter().reformat(frame, format="rgb24").to_image().rotate(frame.rotation, expand=True)


def _name(content: Path | bytes) -> str:
    return f"the video {content}" if isinstance(content, Path) else "the embedded video"


@contextmanager
def _opened(content: Path | bytes) -> Iterator[Any]:
    """Its first video stream. Whatever goes wrong with it is put into words."""
    try:
        import av
    except ImportError:
        raise InputError("Video files need PyAV. Install it with: pip install 'av>=14.1'") from None
    if isinstance(content, Path):
        require_file(content, "video")
    lenient = {"metadata_errors": "ignore"} if Version(av.__version__).major < 19 else {}  # later ones always are
    try:
        with (
            content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file,
            av.open(file, "r", options={"format_whitelist": CONTAINERS}, **lenient) as container,
        ):
            yield container.streams.video[0]
    except RowError:
        raise
    except (av.FFmpegError, OSError, LookupError, StopIteration, TypeError, AttributeError) as error:
        cause = getattr(error, "strerror", None) or "it has no frames with times"
        raise RowError(f"{_name(content)} is cut, damaged or no video ({cause}). Copy it again, as MP4.") from None

"""Choosing frames of a video, and decoding each from the keyframe before it.

Listing reads every packet and decodes none, which gives each frame's true time and its keyframe.
So any worker can decode any stretch of a long video.
"""

from __future__ import annotations

import hashlib
import heapq
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from shoal.vision.containers.members import HAS_CHANGED, Entry, VideoFrame

from .inputs import BadImage, content_digest, is_read_error, over_pixel_limit

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

MAX_FRAMES = 5_000_000
# A video whose packets end this long before its declared duration has been cut short.
MISSING_END_S = 0.5
# Formats without an index seek inexactly. Each of these is tried, as seconds before the keyframe.
_SEEK_MARGINS_S = 0, 2, 30
# FFmpeg also knows playlists and other formats that name further files or URLs. It is given only a
# Python file, these formats, and no protocol with which to open anything else.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,asf,flv,mpeg,mpegts,ogg,mxf",
    "protocol_whitelist": "none",
}
_DAMAGED_FRAME = "the video is damaged at this frame"


def list_frames(file: BinaryIO, every_s: float) -> Iterator[Entry]:
    """Yield the first frame at or after each multiple of `every_s`. Raises `BadImage`."""
    import numpy as np

    file_bytes = file.seek(0, os.SEEK_END)
    with _as_video_fault(), _open(file) as container:
        packets = _PacketIndex(container)
    if not packets.key_pts:
        raise BadImage(packets.damage or "the video has no frames")
    pts, keys = np.sort(packets.pts), np.array(packets.key_pts)
    pts = pts[pts >= keys[0]]
    times_s = ((pts - packets.origin_pts) * packets.tick_s).round(6).clip(0)
    # A little is added, or 0.3 / 0.1 would fall short of 3.
    periods = np.floor(times_s / every_s + 1e-6) if every_s else np.arange(len(pts))
    for number in np.flatnonzero(np.diff(periods, prepend=-1)):
        own, key = int(pts[number]), int(np.searchsorted(keys, pts[number], "right")) - 1
        position = packets.key_pts[key], packets.key_dts[key]
        frame = VideoFrame(int(number), float(times_s[number]), own, *position, file_bytes)
        yield Entry(b"", frame, digest=content_digest(b"%s%d" % (packets.digest, own)))
    if packets.damage:
        last_s = times_s[-1] if len(times_s) else 0
        raise BadImage(f"{packets.damage}; any frames after {last_s:.1f} s are lost")


class _PacketIndex:
    """What one pass over a video's packets shows."""

    def __init__(self, container: InputContainer) -> None:
        import av

        self._container, self._stream = container, _picture_stream(container)
        self.tick_s = float(self._stream.time_base or 1)
        self.pts, self.key_pts, self.key_dts = array("q"), array("q"), array("q")
        self.damage: str | None = None
        self._hash = hashlib.sha256(self._stream.codec_context.extradata or b"")
        self._count, self._end_s = 0, 0.0
        try:
            for packet in container.demux():
                if packet.size and not self._add(packet):
                    break
        except av.FFmpegError:
            self.damage = "the video is damaged"
        self.damage = self.damage or ("the video is cut short" if self._is_cut_short() else None)
        self.origin_pts = (container.start_time or 0) / av.time_base / self.tick_s
        if container.format.name == "avi":  # it has no timestamps, and FFmpeg's may begin at 1
            self.origin_pts = min(self.pts, default=0)
        self._hash.update(self._first_rotation())
        self.digest = self._hash.digest()

    def _add(self, packet: av.Packet[Any]) -> bool:
        """Returns whether to go on."""
        pts = packet.pts
        if pts is not None:
            end_s = float((pts + (packet.duration or 0)) * (packet.time_base or 0))
            self._end_s = max(self._end_s, end_s)
        if packet.stream_index != self._stream.index:
            return True
        self._count += 1
        if max(self._count, self._stream.frames) > MAX_FRAMES:
            raise BadImage(f"the video has over {MAX_FRAMES:,} frames; split it")
        self._hash.update(memoryview(packet))
        if pts is None:
            return True
        if packet.is_keyframe:
            if self.key_pts and pts <= self.key_pts[-1]:
                self.damage = "the video's timestamps go backwards, as if two had been joined"
                return False
            self.key_pts.append(pts)
            self.key_dts.append(pts if packet.dts is None else packet.dts)
        if not packet.is_discard:  # an editor has trimmed it off
            self.pts.append(pts)
        return True

    def _is_cut_short(self) -> bool:
        import av

        container, stream = self._container, self._stream
        if "mov" in container.format.name:
            return self._count < len(stream.index_entries)
        if container.format.name == "avi":  # its frames include empty ones, which repeat the last
            return stream.frames * self.tick_s > self._end_s + MISSING_END_S
        is_declared = container.format.name.startswith(("matroska", "flv"))
        duration_s = (container.duration or 0) / av.time_base
        return is_declared and duration_s > self._end_s + MISSING_END_S

    def _first_rotation(self) -> bytes:
        """Turning a video changes none of its packets. PyAV shows it only on a decoded frame."""
        import av

        with suppress(av.FFmpegError):
            self._container.seek(self.key_dts[0] if self.key_dts else 0, stream=self._stream)
            self._stream.codec_context.options = {"max_pixels": str(8192 * 8192)}
            for frame in self._container.decode(self._stream):
                return f"{frame.rotation} {self._stream.sample_aspect_ratio}".encode()
        return b""


class FrameReader:
    """Decodes frames of one video, fastest in order. Its methods raise `BadImage`."""

    def __init__(self, file: BinaryIO, max_pixels: int) -> None:
        self._file, self._max_pixels = file, max_pixels
        self._file_bytes = file.seek(0, os.SEEK_END)
        with _as_video_fault():
            self._open()
        self._frames: Iterator[tuple[int, av.VideoFrame]] = iter(())
        self._wanted_pts = 0
        # The keyframe at which decoding began, and the last frame that came out since.
        self._key_pts: int | None = None
        self._last_pts, self._began_before = 0, False
        # The packets that went to the decoder while it was told to skip what nothing refers to.
        self._passed_over: set[int] = set()
        # In AVI, FFmpeg gives these codecs' packets their timestamps in the order of decoding.
        codec = self._stream.codec_context.name
        self._counts_frames = self._container.format.name == "avi" and codec in ("h264", "hevc")
        self._may_skip = not self._counts_frames

    def close(self) -> None:
        self._container.close()

    def read(self, wanted: VideoFrame) -> bytes:
        """Return the frame as a viewer shows it, as a PPM file."""
        if wanted.file_bytes != self._file_bytes:
            raise BadImage(HAS_CHANGED)
        self._wanted_pts = wanted.pts
        if wanted.pts in self._passed_over:  # frames are wanted too closely for skipping to pay
            self._may_skip, self._key_pts = False, None
        with _as_video_fault():
            if self._key_pts != wanted.key_pts or wanted.pts <= self._last_pts:
                self._start(wanted, from_before=False)
            frame = self._advance_to(wanted.pts)
            if frame is None and not self._began_before:
                # After an open GOP's keyframe, H.264 may mention frames before it, which looks
                # like damage to a decoder that has not had them.
                self._start(wanted, from_before=True)
                frame = self._advance_to(wanted.pts)
            if frame is None:
                raise BadImage(_DAMAGED_FRAME)
            return self._as_ppm(frame)

    def _start(self, wanted: VideoFrame, from_before: bool) -> None:
        self._frames, self._key_pts = self._decoded(wanted, from_before), wanted.key_pts
        self._began_before, self._last_pts = from_before, wanted.key_pts - 1

    def _advance_to(self, wanted_pts: int) -> av.VideoFrame | None:
        import av

        with suppress(av.InvalidDataError):
            for pts, frame in self._frames:
                self._last_pts = pts
                if pts >= wanted_pts:
                    # An interlaced frame may have a packet, and so a time, for each field.
                    is_wanted = pts == wanted_pts or frame.interlaced_frame
                    return frame if is_wanted and not frame.is_corrupt else None
        return None

    def _open(self) -> None:
        from av.video.reformatter import VideoReformatter

        self._container = _open(self._file)
        self._stream, self._reformatter = _picture_stream(self._container), VideoReformatter()
        codec = self._stream.codec_context
        if codec.width * codec.height > self._max_pixels:
            size = f"{codec.width} x {codec.height}"
            raise BadImage(f"{size} pixels is {over_pixel_limit(self._max_pixels)}")
        codec.thread_count = 1
        # By default a decoder paints over damage, and says nothing.
        codec.options = {"err_detect": "explode"}

    def _decoded(self, start: VideoFrame, from_before: bool) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield the frames from a keyframe on, with their timestamps. Damage ends them."""
        import av

        fed: list[int] = []
        self._passed_over.clear()
        for packet in self._packets_from(start, from_before):
            codec, pts = self._stream.codec_context, packet.pts
            skips = self._may_skip and pts is not None and pts != self._wanted_pts
            codec.skip_frame = "NONREF" if skips else "DEFAULT"
            if pts is not None and skips and pts > self._wanted_pts:
                self._passed_over.add(pts)
            if pts is not None and self._counts_frames:
                heapq.heappush(fed, pts)
            try:
                frames, is_damaged = packet.decode(), False
            except av.InvalidDataError:
                if pts is not None and pts < start.key_pts:
                    continue  # it comes before the keyframe, and no wanted frame depends on it
                frames, is_damaged = codec.decode(None), True
            for frame in frames:
                own = heapq.heappop(fed) if fed else frame.pts
                if own is not None and not (is_damaged and own == pts):
                    yield own, frame
            if is_damaged:
                return

    def _packets_from(self, start: VideoFrame, from_before: bool) -> Iterator[av.Packet[Any]]:
        """Yield the packets from the frame's keyframe on, or from an earlier keyframe."""
        import av

        for margin_s in (*_SEEK_MARGINS_S, None):
            if margin_s is None:
                self.close()
                self._open()
            else:
                margin = int(margin_s / (self._stream.time_base or 1))
                try:
                    self._container.seek(start.key_dts - margin, stream=self._stream)
                except av.FFmpegError:
                    continue
            packets = self._container.demux(self._stream)
            for packet in packets:
                if not packet.is_keyframe or packet.pts is None:
                    continue
                # At the start of the file, there is no earlier keyframe.
                is_own = packet.pts == start.key_pts and (margin_s is None or not from_before)
                if is_own or (from_before and packet.pts < start.key_pts):
                    yield packet
                    yield from packets
                    return
                if packet.pts >= start.key_pts:
                    break

    def _as_ppm(self, frame: av.VideoFrame) -> bytes:
        import numpy as np

        # Pixels of some videos are not square.
        width = max(1, round(frame.width * (self._stream.sample_aspect_ratio or 1)))
        if width * frame.height > self._max_pixels:
            size = f"{width} x {frame.height}"
            raise BadImage(f"{size} pixels is {over_pixel_limit(self._max_pixels)}")
        rgb = self._reformatter.reformat(frame, width, frame.height, "rgb24", threads=1)
        pixels = np.ascontiguousarray(np.rot90(rgb.to_ndarray(), round(frame.rotation / 90)))
        return b"".join([b"P6 %d %d 255\n" % pixels.shape[1::-1], pixels.data])


def _open(file: BinaryIO) -> InputContainer:
    import av

    file.seek(0)
    return av.open(file, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore")


def _picture_stream(container: InputContainer) -> av.VideoStream:
    from av.stream import Disposition

    for stream in container.streams.video:
        if stream.codec_context and not stream.disposition & Disposition.attached_pic:
            return stream
    raise BadImage("the file has no video that can be decoded")


@contextmanager
def _as_video_fault() -> Iterator[None]:
    import av

    try:
        yield
    except av.FFmpegError as error:
        raise BadImage(
            f"not a video in a supported format, or a damaged one: {error.strerror}"
        ) from None
    except (OSError, ValueError, OverflowError) as error:  # a damaged file asks for a wild seek
        if is_read_error(error):
            raise
        raise BadImage(f"the video is damaged: {error}") from None

"""Choosing the frames of a video.

Listing reads every packet and decodes only the first, which gives each frame's true time and its
keyframe. So any worker can decode any stretch of a long video.
"""

from __future__ import annotations

import hashlib
import os
from array import array
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from shoal.vision.containers.members import Entry, VideoFrame

from .inputs import BadImage, content_digest
from .video_files import as_video_fault, display_matrix, ends_early, open_video, picture_stream

if TYPE_CHECKING:
    import av
    from av.container import InputContainer

MAX_FRAMES = 5_000_000
# A video whose packets end this long before its declared duration has been cut short.
MISSING_END_S = 0.5
_CUT_SHORT = "the video is cut short"


def list_frames(file: BinaryIO, every_s: float) -> Iterator[Entry]:
    """Yield the first frame at or after each multiple of `every_s`. Raises `BadImage`."""
    import numpy as np

    file_bytes = file.seek(0, os.SEEK_END)
    with as_video_fault(), open_video(file) as container:
        packets = _PacketIndex(container)
        if not packets.damage and ends_early(file, container.format.name):
            packets.damage = _CUT_SHORT
    if not packets.key_pts:
        raise BadImage(packets.damage or "the video has no frames")
    pts, keys = np.sort(packets.pts), np.array(packets.key_pts)
    pts = pts[pts >= keys[0]]
    if packets.damage and packets.last_dts is not None:
        # A later frame may have come before others that are lost, so its number is unknown.
        pts = pts[pts <= max(packets.last_dts, keys[0])]
    times_s = ((pts - packets.origin_pts) * packets.tick_s).round(6).clip(0)
    # A little is added, or 0.3 / 0.1 would fall short of 3.
    periods = np.floor(times_s / every_s + 1e-6) if every_s else np.arange(len(pts))
    chosen, rate = np.flatnonzero(np.diff(periods, prepend=-1)), packets.rate_if_untimed
    for index in chosen:
        own, key = int(pts[index]), int(np.searchsorted(keys, pts[index], "right")) - 1
        number = round(times_s[index] * rate) if rate else int(index)
        position = packets.key_pts[key], packets.key_dts[key]
        frame = VideoFrame(number, float(times_s[index]), own, *position, file_bytes)
        yield Entry(b"", frame, digest=content_digest(b"%s%d" % (packets.digest, own)))
    if packets.damage:
        last_s = times_s[-1] if len(times_s) else 0
        raise BadImage(f"{packets.damage}; any frames after {last_s:.1f} s are lost")
    if rate and len(chosen) < packets.count // max(1, every_s * rate):
        raise BadImage("some frames were left out for lack of timestamps; convert the video to MP4")


class _PacketIndex:
    """What one pass over a video's packets shows."""

    def __init__(self, container: InputContainer) -> None:
        import av

        self._container, self._stream = container, picture_stream(container)
        self.tick_s = float(self._stream.time_base or 1)
        self.pts, self.key_pts, self.key_dts = array("q"), array("q"), array("q")
        self.damage: str | None = None
        self.last_dts: int | None = None
        self._hash = hashlib.sha256(self._stream.codec_context.extradata or b"")
        self.count, self._end_s = 0, 0.0
        try:
            for packet in container.demux():
                if packet.size and not self._add(packet):
                    break
        except av.FFmpegError:
            self.damage = "the video is damaged"
        self.damage = self.damage or (_CUT_SHORT if self._is_cut_short() else None)
        self.origin_pts = (container.start_time or 0) / av.time_base / self.tick_s
        if container.format.name == "avi":  # it has no timestamps, and FFmpeg's may begin at 1
            self.origin_pts = min(self.pts, default=0)
        # In a program stream, small frames that share a packet may have no timestamps. The frame
        # rate then gives the other frames their numbers.
        has_untimed = container.format.name == "mpeg" and len(self.pts) < self.count
        self.rate_if_untimed = float(self._stream.guessed_rate or 0) if has_untimed else 0.0
        self._hash.update(self._first_rotation())
        self.digest = self._hash.digest()

    def _add(self, packet: av.Packet[Any]) -> bool:
        """Note a packet of any stream. Returns whether to read the next."""
        pts = packet.pts
        if pts is not None:
            end_s = float((pts + (packet.duration or 0)) * (packet.time_base or 0))
            self._end_s = max(self._end_s, end_s)
        if packet.stream_index != self._stream.index:
            return True
        self.count += 1
        if max(self.count, self._stream.frames) > MAX_FRAMES:
            raise BadImage(f"the video has over {MAX_FRAMES:,} frames; split it")
        # Trimming or retiming a video may change only these.
        self._hash.update(f"{pts} {packet.is_discard} {packet.size} ".encode())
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
        self.last_dts = packet.dts
        return True

    def _is_cut_short(self) -> bool:
        import av

        container, stream = self._container, self._stream
        if "mov" in container.format.name:
            return self.count < len(stream.index_entries)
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
                return f"{display_matrix(frame)} {self._stream.sample_aspect_ratio}".encode()
        return b""

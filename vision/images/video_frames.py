"""Decoding the frames that were chosen from a video, each from the keyframe before it."""

from __future__ import annotations

import heapq
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, BinaryIO

from shoal.vision.containers.members import HAS_CHANGED, VideoFrame

from .inputs import BadImage, require_within_pixel_limit
from .video_files import as_video_fault, display_matrix, open_video, picture_stream

if TYPE_CHECKING:
    import av

# Formats without an index seek inexactly. Each of these is tried, as seconds before the keyframe.
_SEEK_MARGINS_S = 0, 2, 30
_DAMAGED_FRAME = "the video is damaged at this frame"


class FrameReader:
    """Decodes frames of one video, fastest in order. Its methods raise `BadImage`."""

    def __init__(self, file: BinaryIO, max_pixels: int) -> None:
        self._file, self._max_pixels = file, max_pixels
        self._file_bytes = file.seek(0, os.SEEK_END)
        with as_video_fault():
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
        with as_video_fault():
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

        self._container = open_video(self._file)
        self._stream, self._reformatter = picture_stream(self._container), VideoReformatter()
        codec = self._stream.codec_context
        require_within_pixel_limit(codec.width, codec.height, self._max_pixels)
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
        require_within_pixel_limit(width, frame.height, self._max_pixels)
        rgb = self._reformatter.reformat(frame, width, frame.height, "rgb24", threads=1)
        (a, b, c, d), pixels = display_matrix(frame), rgb.to_ndarray()
        if abs(b) > abs(a):
            pixels, a, d = pixels.swapaxes(0, 1), c, b
        shown = np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
        return b"".join([b"P6 %d %d 255\n" % shown.shape[1::-1], shown.data])

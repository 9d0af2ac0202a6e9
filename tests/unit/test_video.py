"""Videos: which frames are taken, that each is the right one, and what damage does."""

import io
from itertools import accumulate
from random import Random

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from shoal.client import Options, UsageError
from shoal.client.inputs.filters import skipped_in_words
from shoal.client.inputs.listing import Listing
from shoal.vision.images import video_listing
from tests.support.containers import contents, listed, number_in, numbered_frame, write_video
from tests.support.pictures import distance
from tests.support.web import web_server

FORMATS = [
    ("a.mp4", "libx264", {}),
    ("open.mp4", "libx264", {"x264-params": "open-gop=1:scenecut=0"}),
    ("a.mov", "libx265", {"x265-params": "log-level=none"}),
    ("a.mkv", "libx264", {}),
    ("a.webm", "libvpx-vp9", {"deadline": "realtime"}),
    ("a.ts", "libx264", {}),
    ("a.mpg", "mpeg2video", {"bf": "2"}),
    ("a.avi", "mpeg4", {"bf": "2"}),
    ("h264.avi", "libx264", {}),
    ("a.flv", "libx264", {}),
    ("a.wmv", "wmv2", {}),
    ("a.ogv", "libvpx", {}),
]


def picture(content):
    return Image.open(io.BytesIO(content))


def shown(path, **options):
    """The number in each frame's picture, or its error."""
    rows = contents(path, **options)
    return [one if isinstance(one, str) else number_in(picture(one)) for _, one in rows]


@pytest.mark.parametrize("name, codec, options", FORMATS)
def test_every_frame_is_found_in_any_order(tmp_path, name, codec, options):
    path = write_video(tmp_path / name, 100, codec, **options)
    frames = [(file.frame.number, file.frame.time_s) for file in listed(path)]
    assert frames == [(0, 0), (25, 1), (50, 2), (75, 3)]
    assert shown(path) == [0, 25, 50, 75]
    assert shown(path, every=0) == [*range(100)]
    assert shown(path, every="120ms") == [*range(0, 100, 3)]
    files = list(listing := Listing([path], set(), Options(every=0)))
    for file in Random(0).sample(files, 40):
        assert number_in(picture(listing.reader.read(file))) == file.frame.number


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_gives_true_times_and_pyavs_pixels(tmp_path, name):
    times_ms = [*accumulate([0, *[20] * 60, 3500, *[300] * 8])]
    path = write_video(tmp_path / name, times_ms=times_ms)
    files, wanted = listed(path), [0, 50, 61, 62, 66, 69]
    assert [(f.frame.number, f.frame.time_s) for f in files] == [
        (number, times_ms[number] / 1000) for number in wanted
    ]
    with av.open(path) as container:
        theirs = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    for number, (_, content) in zip(wanted, contents(path), strict=True):
        assert np.array_equal(picture(content), theirs[number])


def test_frames_are_not_taken_for_each_other_when_only_the_timestamps_differ(tmp_path):
    paths = [write_video(tmp_path / "plain.mp4"), tmp_path / "trimmed.mp4"]
    with av.open(paths[0]) as source, av.open(paths[1], "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux() if packet.size):
            second = int(1 / packet.time_base)
            packet.pts, packet.dts, packet.stream = packet.pts - second, packet.dts - second, stream
            target.mux(packet)
    assert shown(paths[1]) == [25, 50, 75]
    assert len({file.digest for file in listed(*paths)}) == 7


@pytest.mark.parametrize(
    "rotation, hflip", [(90, False), (180, False), (-90, False), (0, True), (90, True)]
)
def test_a_phones_video_is_upright(tmp_path, rotation, hflip):
    path = write_video(tmp_path / "a.mp4", 5, rotation=rotation, hflip=hflip)
    ((_, content),) = contents(path)
    upright = Image.fromarray(numbered_frame(0)).rotate(rotation, expand=True)
    upright = ImageOps.mirror(upright) if hflip else upright
    assert distance(picture(content), upright) < 5
    assert listed(path)[0].digest != listed(write_video(tmp_path / "b.mp4", 5))[0].digest


def test_frames_without_timestamps_are_counted_and_not_lost_in_silence(tmp_path):
    path = write_video(tmp_path / "a.vob", 100)
    *frames, last = listed(path, every=0)
    assert 1 < len(frames) < 100 and "for lack of timestamps" in last.error
    assert shown(path, every=0)[:-1] == [file.frame.number for file in frames]


def test_videos_in_a_folder_take_an_option(tmp_path):
    write_video(tmp_path / "a.MP4", 30)
    assert not list(listing := Listing([tmp_path], set()))
    assert skipped_in_words(listing.skipped) == "1 .mp4; --videos includes the videos"
    assert len(listed(tmp_path, videos=True)) == len(listed(f"{tmp_path}/*.MP4")) == 2
    assert len(listed(f"{tmp_path}/*", videos=True)) == 2
    for every in "fast", -1:
        with pytest.raises(UsageError, match="duration"):
            Options(every=every)


@pytest.mark.parametrize(
    "name, codec",
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.ts", "libx264"),
        ("a.mpg", "mpeg2video"),
        ("a.wmv", "wmv2"),
        ("a.ogv", "libvpx"),
    ],
)
def test_a_video_that_is_cut_gives_its_frames_and_an_error(tmp_path, name, codec):
    path = write_video(tmp_path / name, 500, codec)
    whole = path.read_bytes()
    # An odd size is never at the end of an MPEG packet.
    for size_bytes in (int(len(whole) * 0.6) + 102 * step | 1 for step in range(25)):
        path.write_bytes(whole[:size_bytes])
        *frames, error = shown(path)
        assert "cut short" in error and 5 < len(frames) < 19
        assert frames[:-1] == [*range(0, 25 * len(frames) - 25, 25)]
        assert frames[-1] in (25 * len(frames) - 25, "the video is damaged at this frame")


def test_damage_costs_the_frames_up_to_the_next_keyframe(tmp_path):
    path = write_video(tmp_path / "a.mp4", 120, **{"x264-params": "scenecut=0:bframes=0"})
    with av.open(path) as container:
        packet = [(one.pos, one.size) for one in container.demux()][45]
    content = bytearray(path.read_bytes())
    content[packet[0] : sum(packet)] = b"\xff" * packet[1]
    path.write_bytes(content)
    assert shown(path) == [0, 25, "the video is damaged at this frame", 75, 100]


@pytest.mark.parametrize("name, codec, options", FORMATS[::3])
def test_any_damage_gives_rows_and_never_an_exception(tmp_path, name, codec, options):
    whole, random = write_video(tmp_path / name, 60, codec, **options).read_bytes(), Random(0)
    for _ in range(40):
        content = bytearray(whole)
        for _ in range(random.randrange(1, 20)):
            content[random.randrange(len(content))] = random.randrange(256)
        (tmp_path / name).write_bytes(content)
        assert contents(tmp_path / name, max_megapixels=1)


def test_a_playlist_opens_no_other_file_and_no_url(tmp_path):
    real = write_video(tmp_path / "real.ts", 30)
    with web_server(lambda _: (200, {}, real.read_bytes())) as server:
        playlists = [
            f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for target in (f"{server.url}/real.ts", real)
        ]
        for text in [*playlists, "ffconcat version 1.0\nfile real.ts\n"]:
            (tmp_path / "a.mp4").write_text(text)
            (error,) = shown(tmp_path / "a.mp4")
            assert error.startswith("not a video")
        assert server.requests == []
        assert shown(f"{server.url}/real.ts") == [0, 25]


def test_too_many_frames_and_too_many_pixels_are_refused(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 30)
    assert all("--max-megapixels" in error for error in shown(path, max_megapixels=0.001))
    monkeypatch.setattr(video_listing, "MAX_FRAMES", 29)
    assert shown(path) == ["the video has over 29 frames; split it"]

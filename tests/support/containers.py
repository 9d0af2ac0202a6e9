"""Archives, data sets, videos and RAW files to test with, and reading them as a worker does."""

import io
import os
import tarfile
import zipfile
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import tifffile
from PIL import Image

from shoal.client import Options
from shoal.client.inputs.listing import Listing
from shoal.vision.images.inputs import BadImage

FRAME_SIZE = 96, 64
NUMBER_BITS = 12


def noise_png(seed, side=24):
    """It does not compress, so that a cut in an archive falls where its position says."""
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    return png.getvalue()


def some_images(count, side=24, first=0):
    return {f"dir/{n:03}.png": noise_png(n, side) for n in range(first, first + count)}


def write_folder(folder, members):
    for name, content in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    with tarfile.open(path, f"w:{_compression(path)}", format=format) as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    if path.suffix == ".zst":
        path.write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    return path


def _compression(path):
    return path.suffix[1:] if path.suffix in (".gz", ".bz2", ".xz") else ""


def write_data_set(path, members, group_rows=4, **columns):
    images = [{"bytes": content, "path": name} for name, content in members.items()]
    table = pa.table({"image": images, **columns})
    pyarrow.parquet.write_table(table, path, row_group_size=group_rows)
    return path


def numbered_frame(number):
    """Its stripes spell its number, and its top is red."""
    bits = [255 * (number >> bit & 1) for bit in range(NUMBER_BITS)]
    pixels = np.zeros((*FRAME_SIZE[::-1], 3), np.uint8)
    pixels[:] = np.repeat(bits, FRAME_SIZE[0] // NUMBER_BITS)[:, None]
    pixels[:16] = 255, 0, 0
    return pixels


def number_in(image):
    stripes = np.asarray(image.convert("L"))[40, 4 :: FRAME_SIZE[0] // NUMBER_BITS]
    return sum(1 << bit for bit, level in enumerate(stripes) if level > 128)


def write_video(
    path, frames=100, codec="libx264", times_ms=None, rotation=0, hflip=False, **options
):
    """At 25 frames a second, unless `times_ms` gives each frame's time."""
    # In MPEG, only a frame that begins a packet has a timestamp, and these frames are tiny.
    muxing = {".mp4": {"movflags": "faststart"}, ".mpg": {"packetsize": "64"}}.get(path.suffix, {})
    if codec == "libx264":  # with its assembly code, the bytes differ from run to run
        options["x264-params"] = ":".join(filter(None, ["asm=0", options.get("x264-params")]))
    with av.open(path, "w", options=muxing) as container:
        stream = container.add_stream(codec, 25, options={"g": "30", "threads": "1", **options})
        encoder = stream.codec_context
        (encoder.width, encoder.height), encoder.pix_fmt = FRAME_SIZE, "yuv420p"
        if times_ms:
            stream.time_base = encoder.time_base = Fraction(1, 1000)
        if rotation or hflip:
            stream.set_display_rotation(rotation, hflip=hflip)
        for number in range(len(times_ms) if times_ms else frames):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), format="rgb24")
            if times_ms:
                frame.pts, frame.time_base = times_ms[number], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def dng(sensor, preview=None, orientation=1):
    """A DNG of an RGB picture as a colour filter array, with another picture as its preview."""
    rgb = np.asarray(sensor, np.uint16) * 257
    mosaic = rgb[..., 1].copy()
    mosaic[::2, ::2], mosaic[1::2, 1::2] = rgb[::2, ::2, 0], rgb[1::2, 1::2, 2]
    identity = [value for n in (1, 0, 0, 0, 1, 0, 0, 0, 1) for value in (n, 1)]
    camera = [
        *((274, "H", 1, orientation), (50706, "B", 4, (1, 4, 0, 0)), (50708, "s", 0, "Test")),
        *((50721, "2i", 9, identity), (50728, "2I", 3, (1, 1) * 3)),
    ]
    pattern = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "I", 1, 65535)]
    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        if preview:
            first = {"subfiletype": 1, "subifds": 1, "extratags": camera, "compression": "jpeg"}
            tiff.write(np.asarray(preview), rowsperstrip=preview.height, **first)
        tiff.write(mosaic, photometric="cfa", extratags=pattern + ([] if preview else camera))
    return file.getvalue()


def listed(*inputs, **options):
    return list(Listing([*inputs], set(), Options(**options)))


def contents(*inputs, **options):
    """Each row's path, with its bytes or its error."""
    listing, found = Listing([*inputs], set(), Options(**options)), []
    with closing(listing.reader) as reader:
        for file in listing:
            try:
                found.append((os.fsdecode(file.row_path), reader.read(file)))
            except BadImage as error:
                found.append((os.fsdecode(file.row_path), str(error)))
    return found

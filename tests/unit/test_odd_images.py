"""Files that look right but are not, and files that look damaged but are whole."""

import io
import struct
import zlib
from random import Random

import numpy as np
import pytest
import tifffile
from PIL import Image, PngImagePlugin

from shoal.vision.images.decode import EncodedImage
from shoal.vision.images.inputs import BadImage
from shoal.vision.records import DEFAULT_MAX_PIXELS
from tests.support.pictures import cat, distance, levels_apart, png_chunk, png_of_16_bits

CAT = cat().reduce(2)
END = b"\xff\xd9"


def saved(picture, format, **options):
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode(content, **options):
    return EncodedImage(io.BytesIO(content), DEFAULT_MAX_PIXELS, **options).decode()


def decode_deep(content, bits=None):
    image = EncodedImage(io.BytesIO(content), DEFAULT_MAX_PIXELS, bits=bits)
    return image.decode(), image.assumed_bits


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def planar_tiff(values, **options):
    if values.ndim == 2:
        return tiff(values, **options)
    return tiff(values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate", **options)


def deepened(picture, bits, dtype="u2"):
    return np.round(np.asarray(picture) / 255 * (2**bits - 1)).astype(dtype)


WRITERS = {
    "png": png_of_16_bits,
    "tiff": tiff,
    "big-endian tiff": lambda values: tiff(values, byteorder=">"),
    "tiff with the default maximum": lambda values: tiff(values, extratags=[(281, "H", 1, 65535)]),
    "planar tiff": planar_tiff,
    "deflated tiff": lambda values: tiff(values, compression="zlib"),
}


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_depth_that_is_not_declared_is_taken_from_the_values(writer, mode, bits):
    picture, assumed = decode_deep(WRITERS[writer](deepened(CAT.convert(mode), bits)))
    assert levels_apart(picture, CAT.convert(mode).convert("RGB")) <= (bits == 16)
    assert assumed == (bits if bits < 16 else None)


def test_compressed_planes_are_read_at_16_bits_and_refused_at_fewer():
    assert levels_apart(decode(planar_tiff(deepened(CAT, 16), compression="zlib")), CAT) == 0
    with pytest.raises(BadImage, match="planes"):
        decode(planar_tiff(deepened(CAT, 12), compression="zlib"))


def test_grey_with_alpha_and_32_bit_files_too():
    grey = CAT.convert("L")
    with_alpha = np.dstack([deepened(grey, 12), np.full(grey.size[::-1], 65535, "u2")])
    files = png_of_16_bits(with_alpha), *(tiff(deepened(grey, 12, t)) for t in ("i4", "u4", "f4"))
    for content in files:
        picture, assumed = decode_deep(content)
        assert (levels_apart(picture, grey.convert("RGB")), assumed) == (0, 12)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_dark_picture_stays_dark_if_the_file_or_the_user_gives_its_depth(mode):
    dark = CAT.convert(mode).point(lambda level: level // 8)
    values, bands = deepened(dark, 12), len(mode)
    declaring = [
        tiff(values, extratags=[(281, "H", bands, [4095] * bands)]),
        png_of_16_bits(values, png_chunk(b"sBIT", bytes([12] * bands))),
        png_of_16_bits(values << 4, png_chunk(b"sBIT", bytes([12] * bands))),
    ]
    for content, bits in [*((content, 14) for content in declaring), (tiff(values), 12)]:
        picture, assumed = decode_deep(content, bits)
        assert levels_apart(picture, dark.convert("RGB")) <= 1 and assumed is None
    assert decode_deep(tiff(values))[1] == 10


def test_a_tiff_of_packed_12_bit_samples():
    grey = CAT.convert("L").crop((0, 0, 100, 100)).point(lambda level: level // 8)
    first, second = deepened(grey, 12, "u4").reshape(-1, 2).T
    packed = np.stack([first >> 4, (first << 4 | second >> 8) & 255, second & 255], 1).astype("u1")
    tags = {256: 100, 257: 100, 258: 12, 259: 1, 262: 1, 273: 110, 278: 100, 279: packed.size}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    content = b"II*\0\x08\0\0\0\x08\0" + entries + bytes(4) + packed.tobytes()
    assert levels_apart(decode(content), grey.convert("RGB")) == 0


@pytest.mark.parametrize("bits", [12, 16])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_white_is_zero(bits, options):
    grey = CAT.convert("L")
    content = tiff(2**bits - 1 - deepened(grey, bits), photometric="miniswhite", **options)
    assert levels_apart(decode(content), grey.convert("RGB")) == 0


JPEGS = {
    "baseline": saved(CAT, "JPEG"),
    "optimised": saved(CAT, "JPEG", optimize=True, quality=95, subsampling=0),
    "progressive": saved(CAT, "JPEG", progressive=True),
    "restart markers": saved(CAT, "JPEG", restart_marker_rows=1),
    "grey": saved(CAT.convert("L"), "JPEG"),
    "cmyk": saved(CAT.convert("CMYK"), "JPEG"),
    "with a thumbnail": saved(CAT, "JPEG", exif=b"Exif\0\0" + saved(CAT.reduce(8), "JPEG")),
}
EACH_JPEG = pytest.mark.parametrize("content", JPEGS.values(), ids=JPEGS)


@EACH_JPEG
@pytest.mark.parametrize("enough_px", [None, 30])
def test_a_jpeg_with_all_its_pixels_is_read_however_it_ends(content, enough_px):
    clip = b"\0\0\0\x18ftypmp42" + Random(0).randbytes(20_000)
    expected = decode(content, enough_px=enough_px)
    for ending in b"", b"\xff", clip, END + clip, bytes(5000), END + bytes(5000):
        assert distance(decode(content[:-2] + ending, enough_px=enough_px), expected) == 0


@EACH_JPEG
@pytest.mark.parametrize("enough_px", [None, 30])
def test_a_cut_jpeg_is_an_error_however_it_ends(content, enough_px):
    for share in 0.2, 0.35, 0.5:
        kept = content[: int(share * len(content))]
        zeros = bytes(len(content) - len(kept))
        for ending in b"", END, zeros, zeros + END, zeros * 20 + END:
            with pytest.raises(BadImage):
                decode(kept + ending, enough_px=enough_px)
    with pytest.raises(BadImage, match="truncated"):
        decode(content[: len(content) * 98 // 100], enough_px=enough_px)


def test_a_jpeg_that_is_cut_exactly_at_a_marker_is_an_error():
    restarts, progressive = JPEGS["restart markers"], JPEGS["progressive"]
    for content in (
        restarts[: restarts.index(b"\xff\xd3")] + END,
        progressive[: progressive.rindex(b"\xff\xc4")],
        progressive[: progressive.rindex(b"\xff\xc4")] + END,
    ):
        with pytest.raises(BadImage, match="truncated"):
            decode(content)


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}])
def test_a_picture_that_really_ends_in_grey_is_whole(options):
    picture = Image.new("RGB", (800, 800), (128, 128, 128))
    picture.paste(CAT)
    for size in range(784, 801, 4):  # the last byte is filled up with other bits each time
        content = saved(part := picture.crop((0, 0, size, size)), "JPEG", **options)
        assert distance(decode(content), part) < 1 and distance(decode(content[:-2]), part) < 1


def with_bad_checksum(chunk):
    return chunk[:-1] + bytes([chunk[-1] ^ 1])


SIDE_CHUNKS = {
    "large text": png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2 << 20))),
    "large profile": png_chunk(b"iCCP", b"icc\0\0" + zlib.compress(bytes(2 << 20))),
    "damaged resolution": with_bad_checksum(png_chunk(b"pHYs", bytes(9))),
    "damaged profile": with_bad_checksum(png_chunk(b"iCCP", b"icc\0\0" + zlib.compress(b"x"))),
    "short resolution": png_chunk(b"pHYs", b"x"),
}


@pytest.mark.parametrize("chunk", SIDE_CHUNKS.values(), ids=SIDE_CHUNKS)
@pytest.mark.parametrize("before", [b"IDAT", b"IEND"])
def test_a_side_chunk_does_not_spoil_a_png(chunk, before):
    exif = Image.Exif()
    exif[0x0112] = 6
    clean = saved(CAT.convert("P"), "PNG", transparency=3, exif=exif)
    at = clean.index(before) - 4
    content = clean[:at] + chunk + clean[at:]
    assert distance(decode(content), decode(clean)) == 0
    with pytest.raises(BadImage):
        decode(content[: content.index(b"IDAT") + 1000])


def test_a_png_with_a_damaged_header_stays_an_error():
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", "x")
    content = bytearray(saved(CAT, "PNG", pnginfo=text))
    content[19] ^= 1
    with pytest.raises(BadImage, match="header is damaged"):
        decode(bytes(content))


def tiff_with_thumbnail(**options):
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(np.asarray(CAT.resize((160, 120))), subfiletype=1, **options)
        writer.write(np.asarray(CAT))
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        tiff_with_thumbnail(subifds=1),
        tiff(np.asarray(CAT), extratags=[(50706, "B", 4, (1, 4, 0, 0))]),
        tiff(np.zeros((8, 8), "u2"), photometric="cfa"),
        b"FUJIFILMCCD-RAW 0201" + bytes(100),
        b"\0\0\0\x18ftypcrx " + bytes(100),
    ],
    ids=["nef", "dng", "pef", "raf", "cr3"],
)
def test_a_raw_file_that_cannot_be_developed_is_an_error_and_not_its_thumbnail(content):
    with pytest.raises(BadImage, match="cannot decode the image"):
        decode(content)


def test_a_tiff_that_begins_with_a_thumbnail_gives_its_full_picture():
    assert distance(decode(tiff_with_thumbnail()), CAT) == 0


def test_a_phones_200_megapixel_photo_is_within_the_default_limit():
    content = bytearray(saved(Image.new("L", (8, 8)), "JPEG"))
    at = content.index(b"\xff\xc0") + 5
    content[at : at + 4] = struct.pack(">HH", 12288, 16384)
    assert EncodedImage(io.BytesIO(content), DEFAULT_MAX_PIXELS).pixels == 16384 * 12288


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("filler", [b"\0", b"\xff"])
def test_a_jpeg_with_a_lost_sector_is_an_error(options, filler):
    content = saved(cat(), "JPEG", quality=90, **options)
    for start in range(2048, len(content) - 2048, 2048):
        try:
            picture = decode(content[:start] + filler * 512 + content[start + 512 :])
        except BadImage:
            continue
        # Only the last bits of the detail, which a progressive file has in scans of their own.
        assert options == {"progressive": True} and distance(picture, decode(content)) < 2


def test_a_jpeg_whose_flat_area_is_encoded_as_zeros_is_whole():
    picture = Image.new("RGB", (1600, 1600), "white")
    picture.paste(CAT, (1300, 1400))
    content = saved(picture, "JPEG", optimize=True)
    assert bytes(512) in content
    assert decode(content).size == picture.size

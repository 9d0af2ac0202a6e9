"""Decoding an ordinary HEIC photo at a reduced size, several times faster than libheif does.

A phone stores a photo as a grid of HEVC tiles, and a small preview beside it. FFmpeg decodes only
the tiles that are needed, and each is reduced before its colours are converted. Whatever is
unusual or damaged gives None, and is left to libheif.
"""

import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Self

import av
import numpy as np
from PIL import Image

from .heif_items import HeifItem, read_items
from .placement import Size

_UNUSUAL = ValueError, LookupError, struct.error, av.FFmpegError
# By the code in ITU-T H.273: the weights of red and blue in the luma. Code 2 is "unspecified".
_BT_601 = 0.299, 0.114
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 2: _BT_601, 5: _BT_601, 6: _BT_601, 9: (0.2627, 0.0593)}
_FULL_RANGE = 2
# What a rotation or a mirroring does, by the type of its box and the one byte in that.
_TURNS = {
    (b"irot", 0): None,
    (b"irot", 1): Image.Transpose.ROTATE_90,
    (b"irot", 2): Image.Transpose.ROTATE_180,
    (b"irot", 3): Image.Transpose.ROTATE_270,
    (b"imir", 0): Image.Transpose.FLIP_TOP_BOTTOM,
    (b"imir", 1): Image.Transpose.FLIP_LEFT_RIGHT,
}
_SIDEWAYS = Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_270
# What a small picture's tiles may cover beyond it.
SPARE_PIXELS = 1 << 20
# A preview is compared with two tiles, which must be cheap beside the whole photo.
MIN_TILES_FOR_PREVIEW = 6
COMPARED_PX = 8
# The largest mean difference, in levels of 255, between a tile and its part of the preview, when
# both are scaled to `COMPARED_PX` a side.
MAX_PREVIEW_DIFFERENCE = 5


class _Grid(NamedTuple):
    """A picture as it is stored. One without tiles is a grid of one."""

    item: HeifItem
    size: Size
    tiles: list[HeifItem]
    tile_size: Size
    columns: int
    turns: list[Image.Transpose]

    @classmethod
    def of(cls, item: HeifItem, items: dict[int, HeifItem]) -> Self:
        tiles, rows, columns = [item], 1, 1
        if item.type == b"grid":
            tiles = [items[number] for number in item.references[b"dimg"]]
            rows, columns = (count + 1 for count in item.content()[2:4])
        (width, height), (tile_width, tile_height) = item.size(), tiles[0].size()
        is_plain = all(
            tile.type == b"hvc1" and tile.size() == (tile_width, tile_height) for tile in tiles
        )
        is_covered = (columns - 1) * tile_width < width <= columns * tile_width
        is_covered &= (rows - 1) * tile_height < height <= rows * tile_height
        # Only the picture's own size has been held against the pixel limit.
        is_covered &= len(tiles) * tile_width * tile_height <= 4 * width * height + SPARE_PIXELS
        is_changed = any(one.property(b"clap") for one in (item, *tiles)) or (
            item.type == b"grid" and any(map(_turns_of, tiles))
        )
        if is_changed or not (is_plain and is_covered and len(tiles) == rows * columns):
            raise ValueError("not a plain picture")
        return cls(
            item, (width, height), tiles, (tile_width, tile_height), columns, _turns_of(item)
        )

    def as_stored(self, upright: tuple[float, float]) -> tuple[float, float]:
        return upright[::-1] if sum(turn in _SIDEWAYS for turn in self.turns) % 2 else upright

    def upright(self, picture: Image.Image) -> Image.Image:
        for turn in self.turns:
            picture = picture.transpose(turn)
        return picture


class HeicPhoto:
    def __init__(self, grid: _Grid, previews: list[_Grid]) -> None:
        self._grid, self._previews = grid, previews

    @classmethod
    def read(cls, content: bytes, upright_size: Size) -> Self | None:
        """`upright_size` is what libheif has found, and has been held against the pixel limit."""
        try:
            primary, items = read_items(content)
            grid = _Grid.of(items[primary], items)
        except _UNUSUAL:
            return None
        previews = []
        for item in items.values():
            if primary in item.references.get(b"thmb", ()):
                with suppress(*_UNUSUAL):
                    previews.append(_Grid.of(item, items))
        return cls(grid, previews) if grid.as_stored(upright_size) == grid.size else None

    def decode(self, least_px: float, shares: tuple[float, float]) -> Image.Image | None:
        """Decode the photo upright, with no side under `least_px` unless it is smaller than that.

        Only these shares of its width and height, around its middle, are sure to be filled in.
        """
        grid = self._grid
        factors = (f for f in (8, 4, 2) if not any(side % (2 * f) for side in grid.tile_size))
        factor = next((f for f in factors if min(grid.size) / f >= least_px), 1)
        if factor == 1 and len(grid.tiles) == 1:  # there is little to gain
            return None
        columns, rows = map(_middle_tiles, grid.size, grid.tile_size, grid.as_stored(shares))
        try:
            return grid.upright(_decode(grid, columns, rows, factor))
        except _UNUSUAL:
            return None

    def preview(self, least_px: int) -> Image.Image | None:
        """Return an upright preview that has no side under `least_px`, and shows this photo."""
        grid = self._grid
        if len(grid.tiles) < MIN_TILES_FOR_PREVIEW:
            return None
        for preview in sorted(self._previews, key=lambda one: one.size):
            (width, height), is_one_tile = preview.size, len(preview.tiles) == 1
            is_same_shape = abs(width * grid.size[1] / grid.size[0] - height) <= 1
            is_usable = is_one_tile and least_px <= min(width, height) < min(grid.size)
            if is_usable and is_same_shape and preview.turns == grid.turns:
                with suppress(*_UNUSUAL):
                    picture = _decode(preview, range(1), range(1), 1)
                    return preview.upright(picture) if self._is_shown_by(picture) else None
        return None

    def _is_shown_by(self, preview: Image.Image) -> bool:
        """Compare two tiles with the preview, since an editor may have left an outdated one."""
        grid, small = self._grid, (COMPARED_PX, COMPARED_PX)
        (tile_width, tile_height), scale = grid.tile_size, preview.width / grid.size[0]
        decoder = _TileDecoder(grid)
        for share in (0.3, 0.65):
            column, row = (
                int(share * whole / side)
                for whole, side in zip(grid.size, grid.tile_size, strict=True)
            )
            left, top = column * tile_width, row * tile_height
            right = min(left + tile_width, grid.size[0])
            bottom = min(top + tile_height, grid.size[1])
            planes = [
                plane.resize(
                    small,
                    Image.Resampling.BOX,
                    (0, 0, part * (right - left), part * (bottom - top)),
                )
                for plane in decoder.planes(row * grid.columns + column)
                if (part := plane.width / tile_width)
            ]
            box = left * scale, top * scale, right * scale, min(bottom * scale, preview.height)
            shown = np.asarray(preview.resize(small, Image.Resampling.BOX, box), np.int16)
            if np.abs(shown - np.asarray(decoder.to_rgb(planes))).mean() > MAX_PREVIEW_DIFFERENCE:
                return False
        return True


class _TileDecoder:
    def __init__(self, grid: _Grid) -> None:
        self._grid, self._settings = grid, b""
        self._codec: av.VideoCodecContext | None = None
        self._matrix: tuple[float, ...] = ()

    def planes(self, number: int) -> list[Image.Image]:
        """Decode one tile. Its luma and its two chroma planes are valid until the next call."""
        tile = self._grid.tiles[number]
        if not (settings := tile.property(b"hvcC")):
            raise ValueError("a tile has no decoder settings")
        if self._codec and settings == self._settings:
            self._codec.flush_buffers()
        else:
            self._settings, self._codec = settings, _open_codec(settings, self._grid.tile_size)
        # Without a packet, the decoder gives the picture that it would hold back in a video.
        (frame,) = self._codec.decode(av.Packet(tile.content())) + self._codec.decode(None)
        is_plain = frame.format.name in ("yuv420p", "yuvj420p") and not frame.is_corrupt
        if not is_plain or (frame.width, frame.height) != self._grid.tile_size:
            raise ValueError("not a plain tile")
        # The file's own description of its colours goes before that in the HEVC data.
        if own := self._grid.item.property(b"colr", b"nclx") or tile.property(b"colr", b"nclx"):
            self._matrix = _colour_matrix(int.from_bytes(own[8:10]), own[10] >= 0x80)
        else:
            self._matrix = _colour_matrix(frame.colorspace, frame.color_range == _FULL_RANGE)
        return [
            Image.frombuffer("L", (one.width, one.height), one, "raw", "L", one.line_size, 1)  # type: ignore[arg-type]
            for one in frame.planes
        ]

    def to_rgb(self, planes: Iterable[Image.Image]) -> Image.Image:
        return Image.merge("RGB", list(planes)).convert("RGB", self._matrix)


def _open_codec(settings: bytes, tile_size: Size) -> av.VideoCodecContext:
    codec = av.CodecContext.create("hevc", "r")
    codec.extradata, codec.thread_count = settings, 1
    # FFmpeg would paint over damage, and would take whatever size the HEVC data claims.
    most_pixels = (tile_size[0] + 128) * (tile_size[1] + 128)
    codec.options = {"err_detect": "explode", "max_pixels": str(most_pixels)}
    return codec


def _decode(grid: _Grid, columns: range, rows: range, factor: int) -> Image.Image:
    """Decode these tiles into a picture that is `factor` times smaller, and black elsewhere."""
    width, height = (side // factor for side in grid.tile_size)
    size = grid.columns * width, len(grid.tiles) // grid.columns * height
    picture, decoder = Image.new("RGB", size), _TileDecoder(grid)
    for row in rows:
        for column in columns:
            luma, *chroma = decoder.planes(row * grid.columns + column)
            if factor == 1:
                chroma = [plane.resize(luma.size, Image.Resampling.NEAREST) for plane in chroma]
            else:
                luma, chroma = luma.reduce(factor), [one.reduce(factor // 2) for one in chroma]
            picture.paste(decoder.to_rgb([luma, *chroma]), (column * width, row * height))
    # The last tiles reach beyond the photo, whose edge may lie within a reduced pixel.
    right, bottom = (side / factor for side in grid.size)
    if right.is_integer() and bottom.is_integer():
        return picture.crop((0, 0, right, bottom))
    whole = round(right), round(bottom)
    return picture.resize(whole, Image.Resampling.BILINEAR, (0, 0, right, bottom))


def _middle_tiles(side: int, tile_side: int, share: float) -> range:
    first = int(max(0, side * (1 - share) / 2))
    return range(first // tile_side, (side - 1 - first) // tile_side + 1)


def _turns_of(item: HeifItem) -> list[Image.Transpose]:
    turns = (_TURNS[name, body[0]] for name, body in item.properties if name in (b"irot", b"imir"))
    return [turn for turn in turns if turn is not None]


def _colour_matrix(code: int, is_full_range: bool) -> tuple[float, ...]:
    """Return the matrix that turns Y, Cb and Cr into RGB, in the form that Pillow takes."""
    red, blue = _LUMA_WEIGHTS[code]
    black, luma, chroma = (0, 1, 1) if is_full_range else (16, 255 / 219, 255 / 224)
    to_red, to_blue, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    rows = (0, to_red), (-to_blue * blue / green, -to_red * red / green), (to_blue, 0)
    return tuple(v for cb, cr in rows for v in (luma, cb, cr, -black * luma - 128 * (cb + cr)))

"""Pictures for a page: an input's pixels, scaled and encoded anew, without its metadata."""

import hashlib
import io
import secrets
import threading
from contextlib import nullcontext
from typing import BinaryIO

import msgspec
import numpy as np
from PIL import Image

from shoal.actors.deployment.folders import cache_folder
from shoal.actors.inference.messages import FATAL_IMAGE
from shoal.client.folders import cache_limit_bytes
from shoal.vision.images.decode import EncodedImage
from shoal.vision.images.inputs import BadImage, is_url
from shoal.vision.images.masks import class_colours
from shoal.vision.prepare.eviction import thumbnail_room_bytes
from shoal.vision.prepare.thumbnail_cache import ThumbnailCache

from .columns import StoredRow
from .row_images import RowImages, file_stamp, member_name

THUMBNAIL_PX = 360
LARGE_PX = 2048
LARGE_DECODE_BYTES = 96 << 20

_large_decode = threading.Lock()


class Thumbnails:
    """Several threads may use it. Its methods raise `BadImage`."""

    def __init__(self, images: RowImages) -> None:
        self._images, root = images, cache_folder()
        self._cache = ThumbnailCache(root, thumbnail_room_bytes(root, cache_limit_bytes()))
        # Nothing shows whether the image at a URL has changed, so its thumbnail is not reused by
        # a later command.
        self._url_stamp = secrets.token_bytes(8)

    def close(self) -> None:
        self._cache.close()

    def small(self, stored: StoredRow, side_px: int = THUMBNAIL_PX) -> bytes:
        """Return a JPEG thumbnail of the row's image."""
        file, row = self._images.input_of(stored), stored.row
        stamp = self._url_stamp if is_url(file.path) else file_stamp(file.path)
        if file.blob and stamp in (None, self._url_stamp):
            stamp = file.blob.digest
        facts = file.path, stamp, repr(member_name(row)), row.frame, self._images.options.bits
        key = hashlib.sha256(msgspec.msgpack.encode([*facts, side_px])).digest()[:16]
        if stamp and (cached := self._cache.get(key)):
            return cached
        made = self.photo(stored, side_px)
        if stamp:
            self._cache.put(key, made)
        return made

    def photo(self, stored: StoredRow, side_px: int) -> bytes:
        """Return the row's image as a JPEG with no side over `side_px`."""
        return _encoded(self.picture(stored, side_px), "JPEG")

    def picture(self, stored: StoredRow, side_px: int) -> Image.Image:
        if (stored.row.error or "").startswith(FATAL_IMAGE):
            raise BadImage("it has crashed or hung a decoder, so it is not shown")
        with self._images.open(stored) as file:
            return self._scaled(file, side_px)

    def output(self, stored: StoredRow, side_px: int, is_mask: bool) -> bytes:
        """Return the picture that the model made as a JPEG, or its mask as a PNG in colours."""
        with self._images.open_output(stored.row) as file:
            picture = self._scaled(file, side_px, is_mask)
        if not is_mask:
            return _encoded(picture, "JPEG")
        classes = np.atleast_3d(np.asarray(picture))[..., 0]
        return _encoded(Image.fromarray(class_colours(classes)), "PNG")

    def _scaled(self, file: BinaryIO, side_px: int, is_mask: bool = False) -> Image.Image:
        """Large pictures are decoded one at a time, to bound the memory."""
        options = self._images.options
        # A photo's shorter side is about two thirds of the longer.
        image = EncodedImage(file, options.max_pixels, side_px * 2 // 3, options.bits)
        with _large_decode if image.peak_bytes() > LARGE_DECODE_BYTES else nullcontext():
            picture = image.decode(as_stored=is_mask)
            resampling = Image.Resampling.NEAREST if is_mask else Image.Resampling.BICUBIC
            picture.thumbnail((side_px, side_px), resampling)
        return picture


def _encoded(picture: Image.Image, format: str) -> bytes:
    picture.info = {}
    picture.save(encoded := io.BytesIO(), format, quality=82, compress_level=1)
    return encoded.getvalue()

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from shoal.vision.images.simd_resize import resize_quickly
from tests.support.pictures import cat

PHOTO = cat().resize((120, 120))
SIDES, SHARES = st.integers(1, 120), st.floats(0, 0.45)


@settings(max_examples=300)
@given(
    st.tuples(SIDES, SIDES),
    st.tuples(SIDES, SIDES),
    st.tuples(SHARES, SHARES, SHARES, SHARES),
    st.sampled_from(["bilinear", "bicubic", "lanczos"]),
    st.sampled_from(["RGB", "L"]),
)
def test_it_gives_pillows_pixels_but_for_rounding(have, want, cut, interpolation, mode):
    picture, (width, height) = PHOTO.resize(have).convert(mode), have
    box = cut[0] * width, cut[1] * height, (1 - cut[2]) * width, (1 - cut[3]) * height
    expected = np.asarray(picture.resize(want, Image.Resampling[interpolation.upper()], box), int)
    assert (
        np.abs(resize_quickly(picture, want, interpolation, box) - np.atleast_3d(expected)).max()
        <= 2
    )


def test_a_tall_sliver_is_not_scaled_whole(monkeypatch):
    monkeypatch.setattr("shoal.vision.images.simd_resize.simd", object())  # any use of it fails
    sliver = Image.new("L", (1, 300_000), 7)
    assert (resize_quickly(sliver, (224, 224), "bicubic", (0, 9, 1, 10)) == 7).all()

"""Which images int8 is calibrated on."""

import os

from shoal.actors.inference.formats import InputFile, decode_page
from shoal.client.models.samples import SAMPLE_SIZE, SampleFiles


def drawn(paths):
    sample = SampleFiles((InputFile(os.fsencode(path), b"stamp") for path in paths), reader=None)
    return [os.fsdecode(file.path) for file in decode_page(sample.encoded).files]


def test_a_collection_gives_the_same_draw_in_another_folder():
    here, there = (drawn(f"{root}/{n}.jpg" for n in range(1000)) for root in ("/a", "/mnt/b"))
    assert len(here) == SAMPLE_SIZE
    assert list(map(os.path.basename, here)) == list(map(os.path.basename, there))


def test_files_of_one_name_are_drawn_from_all_over_the_collection():
    chosen = drawn(f"/a/{n:03}/image.jpg" for n in range(1000))
    assert {path[3] for path in chosen} == set("0123456789")

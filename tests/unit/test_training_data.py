"""Finding, dividing and feeding a site's data."""

import gzip
import shutil
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from shoal.actors.federation.data.datasets import open_set
from shoal.actors.federation.data.idx import write_idx
from shoal.actors.federation.data.loader import DataLoader, LoaderResources
from shoal.actors.federation.data.masks import read_mask
from shoal.actors.federation.data.partition import divide
from shoal.actors.federation.dataset_schema import difference
from shoal.bus import Refused
from shoal.client import Cluster, ShoalError
from shoal.client.federation.config_file import read_training
from shoal.vision.images.inputs import BadImage
from shoal.vision.records import PreprocessConfig
from tests.support.trainings import SIDE, write_config, write_shapes


@pytest.fixture
def digits(tmp_path):
    (folder := tmp_path / "digits").mkdir()
    for prefix, count in [("train", 60), ("t10k", 12)]:
        write_idx(
            folder / f"{prefix}-images-idx3-ubyte", np.arange(count).repeat(20).reshape(-1, 4, 5)
        )
        write_idx(folder / f"{prefix}-labels-idx1-ubyte", np.arange(count) % 3)
    return folder


def contents(data, split):
    samples = data.splits.get(split, ())
    if data.layout == "idx":
        return (
            [(item.tobytes(), at) for item, at in zip(samples.images, samples.targets, strict=True)]
            if samples
            else []
        )
    pairs = zip(samples.images, samples.targets, strict=True) if samples else ()
    return [
        (Image.open(p).tobytes(), Image.open(t).tobytes() if isinstance(t, str) else t)
        for p, t in pairs
    ]


@given(st.lists(st.integers(0, 5), min_size=8), st.integers(1, 8), st.sampled_from([None, 0.01, 1]))
def test_every_client_gets_something_and_an_even_division_is_even(labels, count, alpha):
    labels = np.array(labels)
    owners = divide({"train": labels}, count, alpha, 0)["train"]
    assert {*owners} == {*range(count)}
    for chosen in [labels >= 0, *(labels == item for item in range(6))] * (not alpha):
        assert np.ptp(np.bincount(owners[chosen], minlength=count)) <= 1


def test_a_lower_alpha_is_less_even_and_the_test_split_follows_the_training_one():
    def shares(owners, labels):
        return np.array(
            [np.bincount(owners[labels == n], minlength=8) / (labels == n).sum() for n in range(10)]
        )

    labels, spreads = {"train": np.arange(60_000) % 10, "test": np.arange(10_000) % 10}, []
    for alpha in (0.1, 0.5, 100):
        owners = divide(labels, 8, alpha, 0)
        train, test = (shares(owners[label], labels[label]) for label in labels)
        assert np.allclose(train, test, atol=0.002)
        # That of one share in Dirichlet's distribution.
        spreads.append(train.std() / np.sqrt(7 / 64 / (8 * alpha + 1)))
    assert spreads == pytest.approx([1, 1, 1], abs=0.25)


@pytest.mark.parametrize("alpha", [None, 0.1])
@pytest.mark.parametrize("layout", ["idx", "folders", "masks"])
def test_a_split_loses_nothing_and_every_client_has_the_same_classes(
    layout, alpha, digits, tmp_path
):
    source = (
        digits if layout == "idx" else write_shapes(tmp_path / "all", with_masks=layout == "masks")
    )
    if layout == "folders":  # names that meet, once the folders within a class are gone
        shutil.copytree(source / "test/dot", source / "train/dot/more")
    shares = Cluster().fed.split(source, tmp_path / "out", clients=4, alpha=alpha)
    whole, parts = open_set(source), [open_set(share.folder) for share in shares]
    assert {(part.layout, part.classes) for part in parts} == {(layout, whole.classes)}
    for split in ("train", "test"):
        assert sorted(content for part in parts for content in contents(part, split)) == sorted(
            contents(whole, split)
        )
    with pytest.raises(ShoalError, match="is not empty"):
        Cluster().fed.split(source, tmp_path / "out", clients=2)
    with pytest.raises(ShoalError, match="too few for 99 clients"):
        Cluster().fed.split(source, tmp_path / "more", clients=99)


def test_folders_as_other_systems_spell_them_are_the_same(tmp_path):
    clean = open_set(write_shapes(tmp_path / "a", classes=("bar", "Dot", "pôle")))
    other = write_shapes(
        tmp_path / "b", classes=("BAR", "dot ", unicodedata.normalize("NFD", "pôle"))
    )
    (other / "test").rename(other / "Test")
    for junk in ("train/BAR/._0.png", "train/BAR/Thumbs.db", "train/.DS_Store"):
        (other / junk).touch()
    found = open_set(other)
    assert difference(found.classes, False, clean.classes) is None
    assert all(contents(found, item) == contents(clean, item) for item in ("train", "test"))
    assert [*open_set(other / "train").splits] == ["train"]
    listed = open_set(other, ["pôle", "ring", "Dot", "bar"])
    assert np.bincount(listed.splits["test"].targets).tolist() == [4, 0, 4, 4]
    with pytest.raises(Refused, match="has the class 'BAR', which `classes` does not list"):
        open_set(other, ["pôle", "dot"])


def test_idx_files_may_be_gzipped_and_named_and_must_be_whole(digits):
    assert open_set(digits).is_numbered and open_set(digits).size == (4, 5)
    (digits / "Classes.txt").write_bytes("\ufeffun\r\n\r\n deux \r\ntrès\r\n".encode())
    plain = digits / "train-images-idx3-ubyte"
    (packed := plain.with_suffix(".gz")).write_bytes(gzip.compress(content := plain.read_bytes()))
    assert open_set(digits).classes == ("un", "deux", "très")
    plain.unlink()
    assert len(open_set(digits).splits["train"]) == 60
    for broken, said in [
        (gzip.compress(content[:-1]), "is cut short"),
        (gzip.compress(content)[:-30], "cannot read"),
        (gzip.compress(content[:4] + b"\xff" * 12), "the limit is 4 GiB"),
        (gzip.compress(b"hello"), "is not an IDX file"),
    ]:
        packed.write_bytes(broken)
        with pytest.raises(Refused, match=said):
            open_set(digits)


@pytest.mark.parametrize(
    ("mode", "values", "classes", "ignore", "expected"),
    [
        ("L", [0, 255, 250], 2, None, [0, 1, 1]),
        ("1", [0, 255, 0], 2, None, [0, 1, 0]),
        ("L", [0, 1, 255], 2, 255, [0, 1, -1]),
        ("P", [2, 1, 255], 3, None, [2, 1, -1]),
        ("RGB", [2, 1, 0], 3, None, [2, 1, 0]),
        ("L", [0, 7, 1], 3, None, "has the value 7, but 3 classes are named"),
        ("P", [0, 1, 255], 2, None, [0, 1, -1]),
    ],
)
def test_a_mask_gives_each_pixels_class(mode, values, classes, ignore, expected, tmp_path):
    Image.fromarray(np.array([values], np.uint8)).convert(mode).save(path := tmp_path / "m.png")
    if isinstance(expected, str):
        with pytest.raises(BadImage, match=expected):
            read_mask(path, classes, ignore)
    else:
        assert read_mask(path, classes, ignore).tolist() == [expected]


@pytest.mark.parametrize("room_bytes", [0, 3000, 10**6])
def test_an_epoch_has_each_sound_image_once_whatever_is_kept(room_bytes, tmp_path):
    data = write_shapes(tmp_path / "all", 32)
    sound = contents(open_set(data), "train")
    (data / "train/dot/broken.png").write_bytes((data / "train/dot/1.png").read_bytes()[:60])
    file = write_config(
        tmp_path / "f.toml", edges={"x": {"node": "n", "clients": {"a": {"data": "."}}}}
    )
    (resources := LoaderResources(2)).room_bytes = room_bytes
    preprocess_config = PreprocessConfig(
        (SIDE, SIDE), (SIDE, SIDE), "squash", "bilinear", (0.5,), (0.5,)
    )
    loader = DataLoader(
        open_set(data).splits["train"],
        resources,
        read_training(file).plan.optimiser.batch_size,
        preprocess_config,
        3,
    )
    for seed in range(2):
        batches = [*loader.batches(np.random.default_rng(seed))]
        found = [
            (item.tobytes(), label) for batch in batches for item, label in zip(*batch, strict=True)
        ]
        assert sorted(found) == sorted(sound) and (loader.skipped, len(batches)) == (1, 4)


@pytest.mark.parametrize(
    "folders", [["train", "test"], ["seg_train/a", "seg_test/a"], ["train/images", "train/labels"]]
)
def test_folders_that_are_no_classes_are_not_taken_for_them(folders, tmp_path):
    for name in folders:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "cat.png").touch()
    with pytest.raises(Refused, match="would be the classes"):
        open_set(tmp_path)


def test_splits_may_lie_within_images_and_masks_and_behind_links(tmp_path):
    usual = open_set(data := write_shapes(tmp_path / "usual", with_masks=True))
    for kind in ("images", "masks"):
        for split in ("train", "test"):
            (folder := tmp_path / "other" / kind / split).mkdir(parents=True)
            (folder / "linked").symlink_to(data / split / kind)
            (folder / "loop").symlink_to(tmp_path)
    other = open_set(tmp_path / "other")
    assert all(contents(other, item) == contents(usual, item) for item in ("train", "test"))

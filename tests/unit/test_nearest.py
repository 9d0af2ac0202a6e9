"""Search and duplicates over stored embeddings, against exact comparison."""

import numpy as np
import pytest
from PIL import Image
from scipy.sparse.csgraph import connected_components

from shoal import client
from shoal.client import ShoalError, UsageError
from shoal.client.analysis import near_pairs
from shoal.client.analysis.duplicates import OTHER_MODELS_THRESHOLD, default_threshold
from tests.support.pictures import cat
from tests.support.result_files import failed, ranked, write_results


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def with_copies(seed, count, width=32):
    random = np.random.default_rng(seed)
    vectors = unit(random.standard_normal((count, width)))
    copies, originals = random.choice(count, (2, count // 10))
    noise = unit(random.standard_normal((len(copies), width)))
    vectors[copies] = unit(vectors[originals] + random.uniform(0, 0.6, (len(copies), 1)) * noise)
    return vectors


def as_sets(labels):
    return {frozenset(group.tolist()) for group in near_pairs.groups_of(labels)}


@pytest.mark.parametrize("seed", range(4))
def test_a_small_collection_gives_the_exact_components(seed, monkeypatch):
    monkeypatch.setattr(near_pairs, "TILE_ROWS", 97)
    monkeypatch.setattr(near_pairs, "MAX_PENDING_LINKS", 50)
    vectors = with_copies(seed, 700)
    expected = as_sets(connected_components(vectors @ vectors.T >= 0.9)[1])
    assert as_sets(near_pairs.linked_components(vectors, 0.9)) == expected != set()


def test_a_large_collection_gives_nearly_every_pair_and_no_other(monkeypatch):
    vectors = with_copies(0, 20_000)
    exact = near_pairs.linked_components(vectors, 0.9)
    monkeypatch.setattr(near_pairs, "MAX_EXACT_WORK", 0)
    monkeypatch.setattr(near_pairs, "CELL_ROWS", 50)
    monkeypatch.setattr(near_pairs, "MIN_PROBES", 1)
    found = near_pairs.linked_components(vectors, 0.9)
    assert all(len(set(exact[group])) == 1 for group in near_pairs.groups_of(found))
    assert np.mean([len(set(found[group])) == 1 for group in near_pairs.groups_of(exact)]) >= 0.98


@pytest.mark.parametrize("exact_work", [0, 10**18])
def test_equal_vectors_are_one_group_even_at_a_threshold_of_1(monkeypatch, exact_work):
    monkeypatch.setattr(near_pairs, "MAX_EXACT_WORK", exact_work)
    vectors = with_copies(0, 1).repeat(5000, axis=0)
    assert len(set(near_pairs.linked_components(vectors, 1))) == 1


def test_search_ranks_by_cosine_and_needs_no_model_for_an_image_of_its_own(tmp_path):
    vectors = with_copies(1, 1200) * np.arange(1, 1201, dtype=np.float32)[:, None]
    records = [{"path": f"/p/{n}.jpg", "embedding": one.tolist()} for n, one in enumerate(vectors)]
    blank = {"path": "/p/blank.jpg", "embedding": [0.0] * 32}
    path = write_results(tmp_path / "r.parquet", [failed("/p/x.jpg"), blank, *records])
    cosines = unit(vectors) @ unit(vectors)[7]
    best = np.argsort(-cosines)[:20]
    found = client.search(path, like="/p/7.jpg")
    assert [one.path for one in found] == [f"/p/{n}.jpg" for n in best]
    assert [one.score for one in found] == pytest.approx(cosines[best], abs=1e-5)
    assert len(client.search(path, like="/p/7.jpg", top_k=5000)) == 1200
    with pytest.raises(ShoalError, match="--model MODEL"):
        client.search(path, "a dog")
    with pytest.raises(UsageError, match="either"):
        client.search(path)


def test_by_default_the_pixels_must_agree_too(tmp_path):
    photo, visited = cat(), cat()
    visited.paste("white", (40, 40, 100, 90))
    pictures = {
        "photo": photo,
        "small": photo.resize((150, 100)),
        "with a visitor": visited,
        "cropped": photo.crop((40, 0, 451, 300)),
        "black": Image.new("RGB", (64, 48)),
        "black too": Image.new("RGB", (32, 24), (1, 1, 1)),
        "white": Image.new("RGB", (64, 48), "white"),
    }
    for name, picture in pictures.items():
        picture.save(tmp_path / f"{name}.jpg", quality=50)
    paths = [str(tmp_path / f"{name}.jpg") for name in (*pictures, "deleted")]
    results = write_results(
        tmp_path / "r.csv", [{"path": p, "embedding": [1.0, 2.0]} for p in paths]
    )
    groups = client.duplicates(results, on_note=(notes := []).append)
    assert [group.paths for group in groups] == [paths[:2], paths[4:6]] and "1 of" in notes[0]
    assert [group.paths for group in client.duplicates(results, threshold=0.9)] == [paths]


def test_a_measured_model_is_known_by_any_of_its_names():
    names = "ResNet50", "timm:resnet50.a1_in1k", "hf:timm/resnet50.a1_in1k@main"
    assert set(map(default_threshold, names)) == {0.78}
    assert default_threshold("my/model") == OTHER_MODELS_THRESHOLD


def test_results_without_embeddings_say_how_to_get_them(tmp_path):
    with pytest.raises(ShoalError, match="--embeddings"):
        client.duplicates(write_results(tmp_path / "r.csv", [ranked("a.jpg", ("a", 1))]))


def test_a_link_and_a_repeated_row_are_no_copies(tmp_path):
    cat().save(tmp_path / "photo.png"), cat().save(tmp_path / "copy.png")
    (tmp_path / "link.png").symlink_to("photo.png")
    paths = [str(tmp_path / f"{name}.png") for name in ("link", "photo", "photo", "copy")]
    records = [{"path": path, "embedding": [1.0]} for path in paths]
    assert client.duplicates(write_results(tmp_path / "r.csv", records[:3])) == []
    assert client.duplicates(write_results(tmp_path / "r.csv", records))[0].paths == paths[2:]

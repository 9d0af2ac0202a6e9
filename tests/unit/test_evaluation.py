"""`shoal eval` gives scikit-learn's figures for classes, and pycocotools' for boxes."""

import json
from random import Random

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from shoal import client
from shoal.client import Prediction, ShoalError, UsageError
from tests.support.result_files import SUFFIXES, boxed, failed, ranked, write_results

NAMES = ["ant", "bee", "cow", "dog", "eel"]


@pytest.mark.parametrize("seed", range(8))
def test_classes_are_measured_as_by_scikit_learn(tmp_path, seed):
    random = np.random.default_rng(seed)
    truths, scores = random.choice(NAMES[:4], 60), random.random((60, len(NAMES)))
    scores[:, seed % len(NAMES)] /= 4  # a class that is seldom or never predicted
    records = [failed("p/ant/broken.jpg")]
    for number, (truth, own) in enumerate(zip(truths, scores, strict=True)):
        top = [(NAMES[at], float(own[at])) for at in np.argsort(-own)[:3]]
        records.append(ranked(f"p/{truth}/{number}.jpg", *top))
    got = client.evaluate(write_results(tmp_path / f"r{SUFFIXES[seed % 4]}", records))
    predicted = [NAMES[at] for at in scores.argmax(axis=1)]
    assert (got.count, got.failed, got.top_k) == (60, 1, 3)
    assert got.accuracy == metrics.accuracy_score(truths, predicted)
    assert got.top_k_accuracy == metrics.top_k_accuracy_score(truths, scores, k=3, labels=NAMES)
    report = metrics.classification_report(truths, predicted, output_dict=True, zero_division=0)
    names = sorted({*truths, *predicted})
    assert list(got.per_class) == names
    for name, figures in [*got.per_class.items(), ("macro avg", got.macro)]:
        theirs = {key: report[name][key.replace("f1", "f1-score")] for key in figures}
        assert figures == pytest.approx(theirs, abs=1e-12)
    matrix = [[got.confusion.get(t, {}).get(p, 0) for p in names] for t in names]
    assert matrix == metrics.confusion_matrix(truths, predicted).tolist()


def test_a_row_without_a_label_and_an_unknown_class_count_as_missed(tmp_path):
    records = [
        ranked("ant/1.jpg", ("ant", 1)),
        ranked("ant/2.jpg"),
        ranked("yak/3.jpg", ("ant", 1)),
    ]
    got = client.evaluate(write_results(tmp_path / "r.csv", records))
    assert (got.accuracy, got.unknown_classes) == (1 / 3, ["yak"])
    assert got.confusion == {"ant": {"(no label)": 1, "ant": 1}, "yak": {"ant": 1}}


@pytest.mark.parametrize(
    "folder, label",
    [
        ("Golden_Retriever", "golden retriever"),
        ("cafe\u0301", "Caf\u00e9"),
        ("tinca-tinca", "tench, Tinca tinca"),
        ("n01440764", "tench"),
        ("n01440764_anything", "tench, Tinca tinca"),
        ("3", "class_3"),
        ("a.zip::dog", "dog"),
    ],
)
def test_a_folder_names_a_class_in_its_own_spelling(tmp_path, folder, label):
    path = write_results(tmp_path / "r.csv", [ranked(f"p/{folder}/1.jpg", (label, 1))])
    assert client.evaluate(path).accuracy == 1


def test_no_match_is_an_error_but_a_class_that_was_never_predicted_is_a_match(tmp_path):
    records = [ranked("p/bee/1.jpg", ("ant", 1))]
    with pytest.raises(ShoalError, match=r"no true class matches.*'bee'.*'ant'"):
        client.evaluate(write_results(tmp_path / "r.csv", records))
    assert client.evaluate(write_results(tmp_path / "r.csv", records, labels=NAMES)).accuracy == 0


TWO_FOLDERS = [
    ranked("/p/a/1.jpg", ("ant", 1)),
    ranked("/p/b/2.jpg", ("ant", 1)),
    ranked("/p/3.jpg"),
]


@pytest.mark.parametrize(
    "name, text",
    [
        ("t.csv", "path,label\n/p/a/1.jpg,ant\n/p/b/2.jpg,bee\n"),
        (
            "t.csv",
            "\ufeffMy survey\r\n\r\nSpecies;Note;File\r\n ANT ;x;a\\1.JPG\r\nBee;y;b\\2.jpg\r\n",
        ),
        ("t.csv", "1.jpg,ant\n2.jpg,bee\n9.jpg,cow\n3.jpg,\n"),
        ("t.csv", "id,label\n1,0\n2,1\n"),
        ("t.tsv", "image\tanimal\n/mnt/p/a/1.jpg\tant\n/mnt/p/b/2.jpg\tbee\n"),
        ("t.jsonl", '{"path": "1.jpg", "label": 0}\n{"path": "2.jpg", "label": 1.0}\n'),
    ],
)
def test_a_table_of_truths_as_people_write_it(tmp_path, name, text):
    (truth := tmp_path / name).write_text(text, newline="")
    results = write_results(tmp_path / "r.parquet", TWO_FOLDERS, labels=NAMES)
    got = client.evaluate(results, truth=truth)
    assert (got.confusion, got.without_truth) == ({"ant": {"ant": 1}, "bee": {"ant": 1}}, 1)


@pytest.mark.parametrize(
    "text, cause",
    [
        ("path,label\n1.jpg,ant\n", "1.jpg in .* could be"),
        ("path,label\na/1.jpg,ant\na/1.jpg,bee\n", "line 3 .* a second class"),
        ("path,label\nz.jpg,ant\n", "no path in"),
        ("path,one,two\na/1.jpg,ant,bee\n", "--truth-column"),
        ("path\na/1.jpg\n", "one of classes"),
        ("path,label\na/1.jpg,yak\n", "no true class matches"),
    ],
)
def test_a_table_of_truths_that_cannot_be_used(tmp_path, text, cause):
    (truth := tmp_path / "t.csv").write_text(text)
    records = [ranked(f"p/{folder}/1.jpg", ("ant", 1)) for folder in "ab"]
    with pytest.raises(ShoalError, match=cause):
        client.evaluate(write_results(tmp_path / "r.csv", records), truth=truth)


def test_a_kept_column_is_the_truth(tmp_path):
    (path := tmp_path / "r.csv").write_text("path,status,label,input_label\na,ok,x,x\nb,ok,x,y\n")
    assert client.evaluate(path, truth_column="label").accuracy == 0.5
    with pytest.raises(UsageError, match="no column 'kind'"):
        client.evaluate(path, truth_column="kind")


def test_a_detector_is_judged_by_the_class_of_its_best_box(tmp_path):
    top = [Prediction("bee", 1, 0.6), Prediction("ant", 0, 0.4)]
    box = "insect", 0, 0.9, [0.0, 0.0, 9.0, 9.0], top
    records = [boxed("ant/1.jpg", box), boxed("ant/2.jpg"), boxed("bee/3.jpg", box)]
    got = client.evaluate(write_results(tmp_path / "r.jsonl", records))
    assert (got.accuracy, got.top_k_accuracy) == (1 / 3, 2 / 3)


def random_scenes(random):
    """Boxes on a coarse grid, so that overlaps and scores often tie."""

    def box():
        return [float(random.randrange(0, 40, 8)) for _ in "xy"] + random.choices(
            [16, 32, 40, 96, 120], k=2
        )

    images = [{"id": id, "file_name": f"{id}.jpg"} for id in random.sample(range(100), 12)]
    annotations, found = [], []
    for image in images:
        for _ in range(random.randrange(8)):
            own = {"image_id": image["id"], "category_id": random.randrange(1, 4), "bbox": box()}
            area = own["bbox"][2] * own["bbox"][3] * random.choice([1, 0.6])
            is_crowd = int(random.random() < 0.15)
            annotations.append(
                {"id": len(annotations) + 1, "area": area, "iscrowd": is_crowd, **own}
            )
            for _ in range(random.randrange(3)):
                near = [value + random.choice([0, 0, 2, 6]) for value in own["bbox"]]
                found.append({**own, "bbox": near})
        for _ in range(random.choice([0, 3, 3, 450])):
            found.append(
                {"image_id": image["id"], "category_id": random.randrange(1, 5), "bbox": box()}
            )
    categories = [{"id": id, "name": name} for id, name in enumerate(NAMES, 1)]
    truth = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    return truth, [{**one, "score": random.randrange(1, 20) / 20} for one in found]


@pytest.mark.parametrize("seed", range(12))
def test_boxes_are_measured_as_by_pycocotools(tmp_path, seed):
    truth, found = random_scenes(Random(seed))
    (truth_file := tmp_path / "truth.json").write_text(json.dumps(truth))
    records = [failed("p/broken.jpg"), boxed("p/unknown.jpg")]
    for image in truth["images"]:
        boxes = [
            (NAMES[one["category_id"] - 1], 0, one["score"], [x, y, x + width, y + height])
            for one in found
            for x, y, width, height in [one["bbox"]]
            if one["image_id"] == image["id"]
        ]
        records.append(boxed(f"p/{image['file_name']}", *boxes))
    got = client.evaluate(write_results(tmp_path / "r.parquet", records), truth=truth_file)

    theirs = COCOeval(coco := COCO(truth_file), coco.loadRes(found), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    figures = [-1 if value is None else value for value in got.coco.values()]
    assert figures == pytest.approx(theirs.stats.tolist(), abs=1e-12) and got.map == figures[0] > 0
    by_class = theirs.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    expected = {name: value for name, value in zip(NAMES, by_class, strict=True) if value >= 0}
    assert {name: own["ap"] for name, own in got.per_class.items()} == pytest.approx(expected)
    assert (got.count, got.failed, got.without_truth) == (12, 1, 1)


def test_a_coco_file_that_cannot_be_used(tmp_path):
    results = write_results(tmp_path / "r.csv", [boxed("1.jpg", ("yak", 0, 1, [0.0, 0, 9, 9]))])
    truth, _ = random_scenes(Random(0))
    for content, cause in [(truth, "no true class matches"), ([], "not a COCO file")]:
        (tmp_path / "t.json").write_text(json.dumps(content))
        with pytest.raises(ShoalError, match=cause):
            client.evaluate(results, truth=tmp_path / "t.json")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_functions_whole_numbers_are_labels_and_any_name_finds_its_truth(tmp_path, suffix):
    records = [
        {"path": "caf\udce9.jpg", "value": {"label": 1}},
        {"path": "b", "value": {"label": 1}},
    ]
    (truth := tmp_path / "t.csv").write_bytes(b"path,label\ncaf\xe9.jpg,1\nb,0\n")
    got = client.evaluate(write_results(tmp_path / f"r{suffix}", records), truth=truth)
    assert (got.count, got.accuracy) == (2, 0.5)


def test_an_error_row_is_counted_apart_even_without_its_cause(tmp_path):
    (path := tmp_path / "r.csv").write_text(
        "path,status,label\ncat/0.jpg,ok,cat\ndog/0.jpg,error,\n"
    )
    assert (client.evaluate(path).accuracy, client.evaluate(path).failed) == (1, 1)


def test_numbered_folders_are_not_matched_with_over_ten_unnamed_classes(tmp_path):
    """A training sorts the folders as 0, 1, 10, 2, so its class 2 is the folder 10."""
    records = [ranked(f"p/{n}/1.jpg", (f"class_{n}", 1)) for n in range(11)]
    with pytest.raises(ShoalError, match="--labels"):
        client.evaluate(write_results(tmp_path / "r.csv", records))

"""The archive's `results/`: finished runs of each kind, on containers, and a trained model."""

import json
from pathlib import Path

import shoal.client
from tests.support import onnx_models
from tests.support.containers import write_data_set, write_tar, write_video, write_zip
from tests.support.trainings import write_shapes

PORTABLE = {"precision": "fp32", "device": "cpu"}
# By output: the model, the input and the options. Paths start from the folder above `results/`.
RUNS = {
    "labels.csv": ("results/trained", "results/a.tar.gz", PORTABLE),
    "vectors.parquet": ("results/classifier.onnx", "results/a.zip", PORTABLE | {"kind": "embed"}),
    "boxes.jsonl": (
        "results/detector.onnx",
        "results/a.parquet",
        PORTABLE | {"then": "results/classifier.onnx"},
    ),
    "frames.jsonl": ("py:results/own.py:corner", "results/a.mp4", {"every": 0.5}),
    "kept.jsonl": ("py:results/own.py:corner", "@results/table.csv", {"keep": ["note"]}),
}


def run(output):
    model, source, options = RUNS[output]
    return shoal.client.run(model, source, f"results/{output}", **options)


def write_finished_runs():
    from tests.support import transformers_models  # slow, and the tests import this module

    (folder := Path("results")).mkdir()
    photos = sorted(Path("run/pictures").iterdir())[:8]
    members = {path.name: path.read_bytes() for path in photos} | {"broken.png": b"x"}
    write_zip(folder / "a.zip", members)
    write_tar(folder / "a.tar.gz", members)
    write_data_set(folder / "a.parquet", members)
    write_video(folder / "a.mp4")
    (folder / "table.csv").write_text("path,note\n" + "".join(f"../{p},é\n" for p in photos))
    (folder / "own.py").write_text("def corner(image):\n    return list(image.getpixel((0, 0)))")
    onnx_models.yolo(folder / "detector.onnx")
    onnx_models.classifier(folder / "classifier.onnx")
    shapes = write_shapes(Path("shapes")) / "train"
    base = transformers_models.save(transformers_models.vit, Path("base"))
    shoal.client.train(base, shapes, folder / "trained", head_only=True)
    rows = {}
    for output, (model, source, options) in RUNS.items():
        run(output)
        rows[output] = [row.as_dict() for row in shoal.client.run(model, source, **options).rows]
    (folder / "rows.json").write_text(json.dumps(rows))

"""Plausible values for the tests that need no real model."""

from shoal.actors.inference.messages import ModelSource, PreparedModel, Recipe

RECIPE = Recipe((224, 224), (235, 235), "center", "bicubic", (0.5, 0.5, 0.5), (0.25, 0.25, 0.25))


def prepared_model(**changes):
    fields = {
        "folder": b"",
        "source": ModelSource("timm", "none"),
        "fingerprint": "",
        "engine": "openvino",
        "reason": "",
        "device": "cpu",
        "precision": "fp32",
        "recipe": RECIPE,
        "classes": 7,
        "gives_probabilities": False,
        "size_bytes": 100 << 20,
        "fixed_batch": None,
        "tuned": False,
        "notes": (),
    }
    return PreparedModel(**fields | changes)

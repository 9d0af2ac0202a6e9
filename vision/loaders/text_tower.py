"""Embedding texts with a CLIP-like model, in the space that they share with images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from shoal.vision.engines.zero_shot import ClassVectors
from shoal.vision.records import ModelSource

from .repository_network import model_folder
from .transformers_models import LOCAL_ONLY, load_model, load_processor

TEXTS_PER_STEP = 64
# Any three unlike texts will do, to find the line from similarities to logits.
_PROBE_TEXTS = "a grey wall", "a dog that runs on a beach", "7"


class TextTower:
    """A loaded model with its tokenizer. Raises `Refused` if it cannot be loaded."""

    def __init__(self, source: ModelSource) -> None:
        with model_folder(source) as folder:
            self.model, _ = load_model(folder, "zero-shot")
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **LOCAL_ONLY)
            if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
                raise ValueError("it was saved without its tokenizer")
        self.is_sigmoid = "siglip" in self.model.config.model_type

    def tokens(self, texts: Sequence[str]) -> Any:
        # SigLIP reads its embedding at the last position, so it was trained fully padded.
        return self._tokenizer(
            list(texts),
            padding="max_length" if self.is_sigmoid else "longest",
            truncation=True,
            max_length=getattr(self.model.config.text_config, "max_position_embeddings", None),
            return_tensors="pt",
        )

    def embed(self, text: str) -> np.ndarray:
        with torch.inference_mode():
            features = self.model.get_text_features(**self.tokens([text])).pooler_output
        vector: np.ndarray = _unit_rows(features)[0]
        return vector


def embed_classes(source: ModelSource, prompts: Sequence[str]) -> ClassVectors:
    """Embed a prompt for each class, and find how the model turns similarities into scores."""
    tower = TextTower(source)
    with model_folder(source) as folder, torch.inference_mode():
        image = load_processor(folder)(images=Image.new("RGB", (256, 256)), return_tensors="pt")

        def run(texts: Sequence[str]) -> Any:
            return tower.model(**tower.tokens(texts), pixel_values=image["pixel_values"])

        probe = run(_PROBE_TEXTS)
        similarities = _unit_rows(probe.text_embeds) @ _unit_rows(probe.image_embeds)[0]
        logits = probe.logits_per_image[0].double().numpy()
        scale, bias = np.polyfit(similarities, logits, 1)
        if not np.allclose(scale * similarities + bias, logits, atol=1e-3):
            raise ValueError("it does not score a text by its cosine to the image")
        steps = range(0, len(prompts), TEXTS_PER_STEP)
        vectors = [run(prompts[start : start + TEXTS_PER_STEP]).text_embeds for start in steps]
    weights = (scale * _unit_rows(torch.cat(vectors))).astype(np.float32)
    return ClassVectors(weights, float(bias), "sigmoid" if tower.is_sigmoid else "softmax")


def _unit_rows(vectors: torch.Tensor) -> np.ndarray:
    return torch.nn.functional.normalize(vectors.double(), dim=1).numpy()

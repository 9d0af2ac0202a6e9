"""Online inference: `serve` and `predict`."""

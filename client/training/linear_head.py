"""Fitting a linear head on embeddings: multinomial logistic regression, by L-BFGS."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

# The inverse of the weights' penalty, for embeddings that are centred and of mean length 1.
INVERSE_PENALTY = 20.0
MAX_ITERATIONS = 100
TOLERANCE = 1e-5
ROWS_PER_STEP = 8192


class LinearHead(NamedTuple):
    # A row for each class.
    weight: np.ndarray
    bias: np.ndarray

    def accuracy(self, embeddings: np.ndarray, targets: np.ndarray) -> float | None:
        hits = sum(
            int(((embeddings[part] @ self.weight.T + self.bias).argmax(1) == targets[part]).sum())
            for part in _parts(len(targets))
        )
        return hits / len(targets) if len(targets) else None


def fit_head(embeddings: np.ndarray, targets: np.ndarray, classes: int) -> LinearHead:
    mean = embeddings.mean(axis=0, dtype=np.float64).astype(np.float32)
    inputs = embeddings - mean
    scale = np.sqrt(np.einsum("ij,ij->i", inputs, inputs).mean()) or np.float32(1)
    inputs /= scale

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        head = flat.astype(np.float32).reshape(classes, -1)
        weight, bias = head[:, :-1], head[:, -1]
        gradient = np.zeros_like(head)
        gradient[:, :-1] = weight / INVERSE_PENALTY
        loss = float(np.square(weight).sum(dtype=np.float64)) / INVERSE_PENALTY / 2
        for part in _parts(len(inputs)):
            logits = inputs[part] @ weight.T + bias
            logits -= logits.max(axis=1, keepdims=True)
            errors = np.exp(logits)
            totals, own = errors.sum(axis=1), (np.arange(len(logits)), targets[part])
            loss += float((np.log(totals) - logits[own]).sum(dtype=np.float64))
            errors /= totals[:, None]
            errors[own] -= 1
            gradient[:, :-1] += errors.T @ inputs[part]
            gradient[:, -1] += errors.sum(axis=0)
        return loss, gradient.ravel().astype(np.float64)

    start = np.zeros(classes * (inputs.shape[1] + 1))
    options = {"maxiter": MAX_ITERATIONS, "ftol": TOLERANCE, "maxcor": 5}
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    head = found.x.reshape(classes, -1)
    # The centring and the scaling go into the head, which then takes embeddings as they are.
    weight = head[:, :-1] / scale
    return LinearHead(weight.astype(np.float32), (head[:, -1] - weight @ mean).astype(np.float32))


def _parts(count: int) -> list[slice]:
    return [slice(start, start + ROWS_PER_STEP) for start in range(0, count, ROWS_PER_STEP)]

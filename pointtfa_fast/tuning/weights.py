"""How much each term should count: the weights with the least held-out cross-entropy."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

RIVALS = 8
"""Only each term's few best classes of a row, and its label, are compared."""
PULL = 1e-2
"""Toward zero, for terms of unit spread and in nats over all rows. It keeps weights finite where
every row is right."""


def fit_weights(terms: list[Tensor], labels: Tensor) -> tuple[list[float], float]:
    """Weights, none negative, for [rows, C] terms; and the mean loss at those weights."""
    classes = terms[0].shape[1]
    tops = [term.topk(min(RIVALS, classes), dim=1, sorted=False).indices for term in terms]
    chosen = torch.cat(tops, dim=1).sort(dim=1).values
    repeated = (chosen.diff(dim=1, prepend=chosen[:, :1] - 1) == 0) | (chosen == labels[:, None])
    # Each rival's score less the label's: [rows, rivals, terms].
    leads = np.stack(
        [
            (t.gather(1, chosen) - t.gather(1, labels[:, None])).cpu().double().numpy()
            for t in terms
        ],
        -1,
    )
    counted = ~repeated.cpu().numpy()
    spreads = np.sqrt(np.square(leads).mean(axis=(0, 1))) + 1e-300
    leads /= spreads
    pull = PULL / len(labels)

    def loss_at(weights: npt.NDArray[np.float64]) -> tuple[float, npt.NDArray[np.float64]]:
        scores = np.where(counted, leads @ weights, -np.inf)
        top = np.maximum(scores.max(axis=1, keepdims=True), 0)
        odds = np.exp(scores - top)
        total = odds.sum(axis=1, keepdims=True) + np.exp(-top)
        return float((np.log(total) + top).mean() + pull * weights @ weights / 2), odds / total

    # Newton's method, on the weights that are not held at zero.
    weights = np.full(len(terms), 2 / len(terms))
    loss, shares = loss_at(weights)
    for _ in range(30):
        weighted = leads * shares[..., None]
        means = weighted.sum(axis=1)
        slope = means.mean(axis=0) + pull * weights
        flat = (-1, len(terms))
        curve = (weighted.reshape(flat).T @ leads.reshape(flat) - means.T @ means) / len(labels)
        free = (weights > 0) | (slope < 0)
        step = np.zeros_like(weights)
        step[free] = np.linalg.solve(
            (curve + pull * np.eye(len(terms)))[free][:, free], slope[free]
        )
        if slope @ step < 1e-6:
            break
        for length in 0.5 ** np.arange(20):
            tried = np.maximum(weights - length * step, 0)
            if (outcome := loss_at(tried))[0] < loss:
                weights, (loss, shares) = tried, outcome
                break
        else:
            break
    return (weights / spreads).tolist(), loss

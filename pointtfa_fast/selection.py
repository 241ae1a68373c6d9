"""RMC: which keys stand for a support set. Keys come out sorted by class."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointtfa_fast import checks, draws
from pointtfa_fast.backends.base import Backend, Clustering


class Selection(NamedTuple):
    keys: Tensor  # [keys, D]: rows as they are, and plain means of rows times their scales
    labels: Tensor  # [keys]
    sources: Tensor  # [keys]: the row each key is or, for a centroid, a row of its class
    clustered: Tensor  # the places of the keys that are centroids


def select_keys(
    features: Tensor,
    scales: Tensor,
    labels: Tensor,
    shots: int | None,
    *,
    backend: Backend,
    seed: int,
    select: str = "kmeans",
    init: str = "k-means++",
) -> Selection:
    """At most `shots` keys a class. A class with no more rows than that keeps them all."""
    device = features.device
    ids = labels.cpu().numpy()
    order = np.argsort(ids, kind="stable")
    sizes = np.bincount(ids)
    starts = np.cumsum(sizes) - sizes
    k = len(ids) if shots is None else min(shots, len(ids))
    counts = np.minimum(sizes, k)
    key_starts = np.cumsum(counts) - counts
    places = np.arange(counts.sum()) + np.repeat(starts - key_starts, counts)

    large = np.flatnonzero(sizes > k)
    slots = key_starts[large, None] + np.arange(k)
    clustered = slots.ravel() if select == "kmeans" else slots.ravel()[:0]
    if len(large) and "random" in (select, init):
        chosen = np.stack([draws.random_rows(seed, c, sizes[c], k) for c in large.tolist()])
        places[slots] = starts[large, None] + chosen

    sources = torch.from_numpy(order[places]).to(device)
    keys = features.index_select(0, sources)
    centroid_places = torch.from_numpy(clustered).to(device)
    if len(clustered):
        numbers = chosen.astype(float) if init == "random" else draws.seeding_draws(seed, large, k)
        job = Clustering(
            features,
            scales,
            torch.from_numpy(order).to(device),
            starts[large],
            sizes[large],
            numbers,
        )
        keys.index_copy_(0, centroid_places, backend.kmeans(job).flatten(0, 1))
    return Selection(keys, labels[sources], sources, centroid_places)


def cache_keys(selection: Selection, features: Tensor, as_given: bool) -> Tensor:
    """The selection's keys at unit length, in place; or, if `as_given`, only its centroids."""
    keys, places = selection.keys, selection.clustered
    # Rows that cancel leave a mean with no direction, so a row of that class stands in.
    cancelled = places[torch.linalg.vector_norm(keys.index_select(0, places), dim=1) < 1e-6]
    keys[cancelled] = features[selection.sources[cancelled]]
    if as_given:
        return keys.index_copy_(0, places, checks.normalize_(keys[places]))
    return checks.normalize_(keys)

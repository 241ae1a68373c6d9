"""The three steps of the method as functions, on the fast kernels.

Rows are used as given, with no normalisation, and results are float32. Each call packs its keys
anew; to query one cache many times, use `Adapter`.
"""

from collections.abc import Callable

from torch import Tensor

from pointtfa_fast import backends, checks, selection
from pointtfa_fast.backends.base import Cache, Packed
from pointtfa_fast.checks import Array
from pointtfa_fast.settings import Formula, check

__all__ = ["cache_logits", "class_kmeans", "refactor_query"]


def refactor_query(
    query: Array, keys: Array, tau: float = 100.0, *, precision: str = "high", backend: str = "auto"
) -> Tensor:
    """CQR: unit(softmax(tau · q Kᵀ) K), for queries [..., D] and keys [S, D]."""
    formula = Formula(tau=check("tau", tau), refactor=True)
    cache = Cache(_keys(keys))
    return _run(lambda packed: packed.refactor, query, cache, formula, precision, backend)


def cache_logits(
    query: Array,
    keys: Array,
    values: Array,
    beta: float = 10.0,
    num_classes: int | None = None,
    *,
    precision: str = "high",
    backend: str = "auto",
) -> Tensor:
    """3D-TFA: exp(beta · (q Kᵀ − 1)) L, [..., C]. `values` is labels [S] or any matrix [S, C]."""
    formula = Formula(beta=check("beta", beta))
    keys = _keys(keys)
    values, classes = checks.labels_or_values(
        "values", values, keys, check("num_classes", num_classes), float_column_is_matrix=True
    )
    cache = Cache(keys, values, classes)
    return _run(lambda packed: packed.logits, query, cache, formula, precision, backend)


def class_kmeans(
    features: Array,
    labels: Array,
    k: int = 16,
    seed: int = 0,
    init: str = "k-means++",
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Euclidean K-means inside each class: centroids, as plain means, and their sorted labels.

    A class with no more than k rows keeps its rows. `init="random"` starts from random rows, as
    the paper does.
    """
    k, seed, init = check("k", k), check("seed", seed), check("init", init)
    features = checks.embeddings("features", features)
    labels, _ = checks.labels("labels", labels, features, None)
    features = checks.float_rows(features, rescale=False)
    scale = checks.common_scale("features", features)
    chosen = selection.select_keys(
        features,
        features.new_full((len(features),), scale),
        labels,
        k,
        backend=backends.choose(backend, features.device),
        seed=seed,
        init=init,
    )
    chosen.keys[chosen.clustered] /= scale
    return chosen.keys, chosen.labels


def _keys(keys: Array) -> Tensor:
    return checks.float_rows(checks.embeddings("keys", keys), rescale=False)


def _run(
    method: Callable[[Packed], Callable[[Tensor, Formula, str], tuple[Tensor, bool]]],
    query: Array,
    cache: Cache,
    formula: Formula,
    precision: str,
    backend: str,
) -> Tensor:
    precision = check("precision", precision)
    query = checks.queries("query", query, cache.keys)
    rows = checks.float_rows(query, rescale=False)
    packed = backends.choose(backend, rows.device).pack(cache, queries=len(rows))
    result, suspect = method(packed)(rows, formula, precision)
    if suspect:
        checks.refuse_bad_rows("keys", cache.keys, zero_ok=True)
        checks.refuse_bad_rows("query", rows, zero_ok=True)
        checks.refuse_overflow(result, formula.beta)
    return result.view(*query.shape[:-1], result.shape[1])

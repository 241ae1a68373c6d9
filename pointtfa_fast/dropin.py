"""The functions that PointTFA's and Tip-Adapter's scripts call, on the fast kernels.

Put `from pointtfa_fast.dropin import *` after a script's own imports. Layouts are the authors':
keys are [D, S], values [S, C] and text weights [D, C]. Tensors come back in the input's dtype and
on its device.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pointtfa_fast import checks, config, ops
from pointtfa_fast.adapter import Adapter

__all__ = ["cls_acc", "data_efficiency", "reinvent_query", "search_hp"]


def cls_acc(output: Tensor, target: Tensor, topk: int = 1) -> float:
    """The percentage of rows of logits whose target is among the `topk` largest."""
    output = checks.matrix("output", output, "[Q, C]")
    target, _ = checks.labels("target", target, output, output.shape[1])
    best = output.topk(min(topk, output.shape[1]), dim=1).indices
    return 100 * int((best == target[:, None]).sum()) / len(target)


def data_efficiency(
    cfg: Mapping[str, Any],
    cache_keys: Tensor,
    cache_values: Tensor,
    train_loader_cache: object = None,
) -> tuple[Tensor, Tensor]:
    """RMC: `cfg["n_clusters"]` unit centroids a class as keys [D, S'], and their one-hot values.

    Labels come from `cache_values`, so the loader is not read. `augment_epoch` has done its work
    by now: the keys are already averaged over the augmented passes.
    """
    keys, values, _ = checks.authors_layout(cache_keys, cache_values, None)
    adapter = Adapter(shots=config.required(cfg, "n_clusters")).fit(keys, values)
    assert adapter.keys is not None
    assert adapter.class_sizes is not None
    labels = torch.repeat_interleave(adapter.class_sizes)
    one_hot = torch.nn.functional.one_hot(labels, len(adapter.class_sizes))
    return adapter.keys.T.to(keys.dtype), one_hot.to(values)


def reinvent_query(test_features: Tensor, cache_keys: Tensor) -> Tensor:
    """CQR, at tau = 100."""
    keys = checks.matrix("cache_keys", cache_keys, "[D, S]").T
    return ops.refactor_query(test_features, keys).to(test_features.dtype)


def search_hp(
    cfg: Mapping[str, Any],
    cache_keys: Tensor,
    cache_values: Tensor,
    features: Tensor,
    labels: Tensor,
    weights: Tensor,
    adapter: torch.nn.Linear | None = None,
) -> tuple[float, float]:
    """The best (beta, alpha) for `features`, which are not refactored.

    `adapter` is Tip-Adapter-F's linear layer, whose weight replaces the keys.
    """
    if not config.required(cfg, "search_hp"):
        return config.required(cfg, "init_beta"), config.required(cfg, "init_alpha")
    if adapter is not None and adapter.bias is not None:
        raise ValueError("adapter has a bias; it must be nn.Linear(D, S, bias=False)")
    keys = cache_keys if adapter is None else adapter.weight.T
    model = Adapter.from_cache(keys, cache_values, weights, refactor=False)
    found = model.search(features, labels, *config.search_axes(cfg))
    edge = f" That is on the grid's edge in {' and '.join(found.edges)}." if found.edges else ""
    print(
        f"After searching, the best accuracy is {100 * found.accuracy:.2f}, at beta "
        f"{found.beta:.2f} and alpha {found.alpha:.2f}.{edge}"
    )
    return found.beta, found.alpha

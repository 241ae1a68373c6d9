"""`Adapter.add`: a cache's keys and some new rows, as one support set."""

import torch

from pointtfa_fast import checks
from pointtfa_fast.checks import Array
from pointtfa_fast.fitting import Support
from pointtfa_fast.settings import Settings
from pointtfa_fast.state import State


def joined(state: State, features: Array, labels: Array, settings: Settings) -> Support:
    """`state` already has the text of any new classes. The old keys are kept to the bit."""
    keys, sizes = state.keys, state.class_sizes
    assert keys is not None
    solved = settings.values == "ridge" or settings.discriminant
    if solved and settings.shots and sizes is not None and sizes.max() >= settings.shots:
        raise ValueError(
            "ridge values and the discriminant are solved from every support row, which a cache "
            "cut to `shots` no longer has; fit again on all the rows"
        )
    rows = checks.queries("features", checks.embeddings("features", features), keys)
    dense = state.dense_values if sizes is None else None
    known = settings.num_classes if state.text_weights is None else len(state.text_weights)
    values, classes = checks.labels_or_values(
        "labels", labels, rows, known if dense is None else dense.shape[1]
    )
    if dense is not None:
        old = dense.float()
        values = (
            values if values.ndim == 2 else torch.nn.functional.one_hot(values, classes).float()
        )
    elif values.ndim == 2 or sizes is None:
        raise ValueError("labels is a matrix that is not one-hot, but this cache has labels")
    else:
        old, classes = torch.repeat_interleave(sizes), max(classes, len(sizes))
    rows = torch.cat([keys.float(), checks.unit_rows("features", rows)])
    text = None if state.text_weights is None else state.text_weights.to(rows.device)
    return Support(
        rows, rows.new_ones(len(rows)), torch.cat([old, values]), classes, text, as_given=True
    )

"""Accuracy figures."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Evaluation:
    """What `Adapter.evaluate` found. Shares run from 0 to 1, and are NaN with no queries."""

    queries: int
    correct: int
    accuracy: float
    top5: float
    mean_per_class: float
    """The mean of `per_class` over the classes that have queries."""
    per_class: Tensor = field(repr=False)
    """Each class's accuracy, float64 [C] on the CPU; NaN for a class with no queries."""

    @classmethod
    def from_places(cls, places: Tensor, labels: Tensor, num_classes: int) -> "Evaluation":
        """`places` says how many classes rank ahead of each query's label."""
        places, labels, queries = places.cpu(), labels.cpu(), len(labels)
        hits = torch.bincount(labels[places == 0], minlength=num_classes)
        per_class = hits.double() / torch.bincount(labels, minlength=num_classes)
        correct = int(hits.sum())
        return cls(
            queries=queries,
            correct=correct,
            accuracy=correct / queries if queries else math.nan,
            top5=int((places < 5).sum()) / queries if queries else math.nan,
            mean_per_class=float(per_class.nanmean()),
            per_class=per_class,
        )

"""A weighted sum over some of the keys, and the one way that two of them combine.

Blocks, slices of a file and the shares of processes all meet here. The GPU kernels' key splits
have the same form, and `merge` in triton_kernels/common.py is this rule inside a kernel.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

LOG2_E = math.log2(math.e)
NO_PEAK = -1e30
"""The peak of no keys. It is finite, so that differences of peaks are never NaN."""


class Partial(NamedTuple):
    """The sum stands for total · 2^(gain · peak)."""

    peak: Tensor  # [Q, 1], or [Q, 1, 1] for sums at several gains
    total: Tensor  # [Q, W] or [Q, N, W]
    gain: Tensor | float = 1.0  # or [N, 1]
    parts_length: Tensor | None = None  # [Q, 1]: the root of the sum of its parts' squared lengths

    @classmethod
    def empty(cls, query: Tensor, *shape: int) -> "Partial":
        """The sum of no keys."""
        peak = query.new_full((len(query), *[1] * len(shape)), NO_PEAK)
        return cls(peak, query.new_zeros((len(query), *shape)))

    def rebased(self, peak: Tensor) -> "Partial":
        """The same sum, against a peak that is no lower. It reuses `total`."""
        factor = torch.exp2(self.gain * (self.peak - peak))
        length = None if self.parts_length is None else self.parts_length * factor
        return Partial(peak, self.total.mul_(factor), self.gain, length)

    def measured(self) -> "Partial":
        """As one part, whose length is tracked through later merges."""
        return self._replace(parts_length=torch.linalg.vector_norm(self.total, dim=1, keepdim=True))


def merge(partials: Iterable[Partial]) -> Partial:
    def pair(a: Partial, b: Partial) -> Partial:
        peak = torch.maximum(a.peak, b.peak)
        a, b = a.rebased(peak), b.rebased(peak)
        if a.parts_length is not None and b.parts_length is not None:
            a = a._replace(parts_length=torch.hypot(a.parts_length, b.parts_length))
        return a._replace(total=a.total.add_(b.total))

    return reduce(pair, partials)

"""The `torch` back end: the method a block of queries and keys at a time, on any device."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from pointtfa_fast.backends import portable_kmeans
from pointtfa_fast.backends.base import Backend, Cache, Clustering, Packed
from pointtfa_fast.backends.blockwise import BlockwisePacked
from pointtfa_fast.settings import Formula

BLOCK_ELEMENTS = 2**22
"""The most that any temporary holds."""
BLOCK_QUERIES = 1024


def working_dtype(device: torch.device, precision: str = "high") -> torch.dtype:
    """float64 for "highest", or if the program lets torch round float32 products to fewer bits."""
    try:
        rounded = torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set for one device only
        rounded = True
    wanted = rounded or precision == "highest"
    return torch.float64 if wanted and device.type in ("cpu", "cuda") else torch.float32


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    known = torch.amp.is_autocast_available(device.type)
    return torch.autocast(device.type, enabled=False) if known else nullcontext()


def _unit(rows: Tensor) -> Tensor:
    """NaN for a zero row. Dividing by the largest entry first keeps the squares in range."""
    rows = rows / rows.abs().amax(dim=1, keepdim=True)
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True)


class TorchPacked(BlockwisePacked):
    """Packs nothing. Blocks of keys are brought to the queries' device as they are needed."""

    def _block_size(self, formula: Formula, precision: str) -> int:
        widest = max(self.cache.num_classes, self.cache.keys.shape[1])
        return min(BLOCK_QUERIES, BLOCK_ELEMENTS // widest)

    def _context(self, device: torch.device) -> AbstractContextManager[object]:
        return no_autocast(device)

    def _ranking_dtype(self, device: torch.device, precision: str) -> torch.dtype:
        return working_dtype(device, precision)

    def _refactor_block(self, query: Tensor, formula: Formula, precision: str, out: Tensor) -> None:
        out.copy_(self._refactor(self._rows(query, formula, precision), formula.tau))

    def _logits_block(
        self, query: Tensor, formula: Formula, precision: str, out: Tensor, ranking: bool
    ) -> Tensor:
        relative = ranking and self.cache.text is None
        logits, scales = self._logits(self._rows(query, formula, precision), formula, relative)
        out.copy_(logits)
        return scales

    @staticmethod
    def _rows(query: Tensor, formula: Formula, precision: str) -> Tensor:
        query = query.to(working_dtype(query.device, precision))
        return _unit(query) if formula.normalize else query

    def _weights(
        self, query: Tensor, gain: float
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """For each block of keys: its slice, its keys, exp(gain · (q Kᵀ − peak)), the running peak
        of q Kᵀ, and the factor that brings earlier sums to that peak."""
        keys = self.cache.keys
        size = max(
            1,
            BLOCK_ELEMENTS
            // max(*query.shape, self.cache.num_classes if self.cache.dense is not None else 1),
        )
        # Smaller weights would give denormal products, which are slow.
        lowest = 0.8 * math.log(torch.finfo(query.dtype).tiny)
        peak = None
        for first in range(0, len(keys), size):
            span = slice(first, first + size)
            block = keys[span].to(query.device).to(query.dtype)
            products = query @ block.T
            least, most = torch.aminmax(products, dim=1, keepdim=True)
            most += least - least  # an infinite key must not pass as a weight of 0
            earlier, peak = (
                most if peak is None else peak,
                most if peak is None else torch.maximum(peak, most),
            )
            weights = torch.threshold_(products.sub_(peak).mul_(gain), lowest, -math.inf).exp_()
            yield span, block, weights, peak, torch.exp(gain * (earlier - peak))

    def _refactor(self, query: Tensor, tau: float) -> Tensor:
        total = torch.zeros_like(query)
        for _, keys, weights, _, factor in self._weights(query, tau):
            total.mul_(factor).add_(weights @ keys)
        total = torch.where((total == 0).all(dim=1, keepdim=True), query, total)
        return torch.where((total == 0).all(dim=1, keepdim=True), total, _unit(total))

    def _logits(self, query: Tensor, formula: Formula, relative: bool) -> tuple[Tensor, Tensor]:
        """Logits and row scales. `relative` leaves each row divided by its largest affinity."""
        cache, device = self.cache, query.device
        z = self._refactor(query, formula.tau) if formula.refactor else query
        logits = query.new_zeros((len(query), cache.num_classes))
        for span, _, weights, peak, factor in self._weights(z, formula.beta):  # noqa: B007
            logits.mul_(factor).add_(self._times_values(weights, span))
        if not relative:
            half = torch.exp(formula.beta / 2 * (peak - 1))
            logits.mul_(half).mul_(half)
        logits.mul_(formula.alpha)
        if formula.balance and cache.balance is not None:
            logits.mul_(cache.balance.to(device))
        magnitudes = logits.abs()
        if cache.text is not None:
            text = cache.text.to(device).to(query.dtype)
            text_term = formula.logit_scale * ((query if formula.raw_text else z) @ text.T)
            logits += text_term
            magnitudes += text_term.abs()
        return logits, magnitudes.amax(dim=1)

    def _times_values(self, weights: Tensor, span: slice) -> Tensor:
        assert self.cache.values is not None
        values = self.cache.values[span].to(weights.device)
        if values.ndim == 2:
            return weights @ values.to(weights.dtype)
        sums = weights.new_zeros((len(weights), self.cache.num_classes))
        if weights.is_cuda:  # there scatter_add_ sums in no fixed order
            sums.T.index_put_((values,), weights.T, accumulate=True)
        else:
            sums.scatter_add_(1, values.expand_as(weights), weights)
        return sums + 0 * weights[:, :1]  # a spoilt row is NaN in empty classes too


class TorchBackend(Backend):
    name = "torch"

    def refusal(self, device: torch.device) -> str | None:
        return None

    def pack(self, cache: Cache, queries: int | None = None) -> Packed:
        return TorchPacked(cache)

    def kmeans(self, job: Clustering) -> Tensor:
        device = job.features.device
        with no_autocast(device):
            return portable_kmeans.cluster(job, working_dtype(device))

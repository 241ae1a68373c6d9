"""The `torch` back end: the method a block of queries and keys at a time, on any device."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from pointtfa_fast.backends import grid as grids
from pointtfa_fast.backends import portable_kmeans
from pointtfa_fast.backends.base import Backend, Cache, Clustering, Packed
from pointtfa_fast.backends.blockwise import BlockwisePacked
from pointtfa_fast.backends.grid import Grid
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


def _exp_(x: Tensor) -> Tensor:
    """In place, with zero for weights so small that their products would be denormal, and slow."""
    return torch.threshold_(x, 0.8 * math.log(torch.finfo(x.dtype).tiny), -math.inf).exp_()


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

    def _affinities(self, query: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
        """For each block of keys: its slice, its keys, q Kᵀ less the running peak, that peak, and
        the earlier peak less that one."""
        keys, dense = self.cache.keys, self.cache.dense
        size = max(1, BLOCK_ELEMENTS // max(*query.shape, 1 if dense is None else dense.shape[1]))
        if query.is_cpu:  # with few queries, converting keys is the cost, so stay in the L2 cache
            size = min(size, max(2**17 // keys.shape[1], 16 * len(query)))
        peak = None
        for first in range(0, len(keys), size):
            span = slice(first, first + size)
            block = keys[span].to(query.device).to(query.dtype)
            products = query @ block.T
            least, most = torch.aminmax(products, dim=1, keepdim=True)
            most += least - least  # an infinite key must not pass as a weight of 0
            earlier = most if peak is None else peak
            peak = torch.maximum(earlier, most)
            yield span, block, products.sub_(peak), peak, earlier - peak

    def _refactor(self, query: Tensor, tau: float) -> Tensor:
        total = torch.zeros_like(query)
        for _, keys, below, _, rise in self._affinities(query):
            total.mul_((tau * rise).exp_()).add_(_exp_(below.mul_(tau)) @ keys)
        total = torch.where((total == 0).all(dim=1, keepdim=True), query, total)
        return torch.where((total == 0).all(dim=1, keepdim=True), total, _unit(total))

    def _logits(self, query: Tensor, formula: Formula, relative: bool) -> tuple[Tensor, Tensor]:
        """Logits and row scales. `relative` leaves each row divided by its largest affinity."""
        cache, device = self.cache, query.device
        z = self._refactor(query, formula.tau) if formula.refactor else query
        logits = query.new_zeros((len(query), cache.num_classes))
        for span, _, below, peak, rise in self._affinities(z):  # noqa: B007
            weights = _exp_(below.mul_(formula.beta))
            logits.mul_((formula.beta * rise).exp_()).add_(self._times_values(weights, span))
        if not relative:
            half = torch.exp(formula.beta / 2 * (peak - 1))
            logits.mul_(half).mul_(half)
        logits.mul_(formula.alpha)
        if formula.balance and cache.balance is not None:
            logits.mul_(cache.balance.to(device))
        magnitudes = logits.abs()
        if (text_term := self._text_term(query, z, formula)) is not None:
            logits += text_term
            magnitudes += text_term.abs()
        return logits, magnitudes.amax(dim=1)

    def _text_term(self, query: Tensor, z: Tensor, formula: Formula) -> Tensor | None:
        text, bias = self.cache.text, self.cache.text_bias
        if text is None:
            return None
        term = formula.logit_scale * (
            (query if formula.raw_text else z) @ text.to(z.device).to(z.dtype).T
        )
        return term if bias is None else term + bias.to(z.device)

    def count_correct(self, query: Tensor, formula: Formula, grid: Grid, targets: Tensor) -> Tensor:
        cache, device = self.cache, query.device
        # Signed values cancel, and mixing the nodes magnifies that.
        precision = "highest" if cache.signed else "high"
        grid = grid.to(device, working_dtype(device, precision))
        counts = targets.new_zeros((len(grid.betas), len(grid.alphas)))
        widest = max(cache.num_classes * len(grid.nodes), len(grid.betas), query.shape[1])
        size = max(1, min(BLOCK_QUERIES, BLOCK_ELEMENTS // widest))
        with no_autocast(device):
            for block, own in (
                zip(query.split(size), targets.split(size), strict=True) if len(query) else ()
            ):
                rows = self._rows(block, formula, precision)
                z = self._refactor(rows, formula.tau) if formula.refactor else rows
                sums, peaks = self._sums_at_nodes(z, grid.nodes)
                if formula.balance and cache.balance is not None:
                    sums *= cache.balance[:, None]
                text_term = self._text_term(rows, z, formula)
                bounds = grids.intervals(sums, text_term, cache.excluded, own, grid.mixing)
                counts += grid.count(*bounds, None if text_term is None else peaks)
        return counts

    def _sums_at_nodes(self, z: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Class sums [Q, C, N] relative to each query's largest affinity, and those affinities."""
        sums = z.new_zeros((len(nodes), len(z), self.cache.num_classes))
        for span, _, below, peak, rise in self._affinities(z):  # noqa: B007
            for own, beta in zip(sums, nodes.tolist(), strict=True):
                own.mul_((beta * rise).exp_()).add_(self._times_values(_exp_(below * beta), span))
        return sums.permute(1, 2, 0), peak[:, 0]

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

"""A cache packed for the Triton kernels, and the choice of kernels for a call."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from pointtfa_fast.backends import gpu_launch as kernels
from pointtfa_fast.backends import gpu_search
from pointtfa_fast.backends.base import FLOAT32_BOUND, GPU_BOUND, Cache, Packed
from pointtfa_fast.backends.blockwise import BlockwisePacked
from pointtfa_fast.backends.gpu_halves import Halves, Noise
from pointtfa_fast.backends.gpu_launch import Finish, Labels, Partials, Rows, ceil_div
from pointtfa_fast.backends.grid import Grid
from pointtfa_fast.backends.partial import LOG2_E, Partial, merge
from pointtfa_fast.backends.portable import TorchPacked
from pointtfa_fast.settings import Formula
from pointtfa_fast.triton_kernels.configs import FEW_QUERIES, TILE_KEYS, Tuning

# With PARTIAL_ELEMENTS, these keep a call's scratch under 256 MB.
WEIGHT_BYTES = 96 * 2**20
ROW_ELEMENTS = 2**22


class TritonPacked(BlockwisePacked):
    def __init__(self, cache: Cache, tuning: Tuning, queries: int | None = None) -> None:
        super().__init__(cache)
        self.tuning, self.keys = tuning, cache.keys
        # Only ops, whose caches serve once, pass keys that have not been checked.
        self.sound = queries is None or bool(cache.keys.sum().isfinite())
        # A block of classes should fill a tile of keys.
        self.class_block = 16 if len(cache.keys) >= 4 * cache.num_classes else 64
        self.labels = None if cache.labels is None else self._sort(cache.labels)
        worthwhile = not cache.signed and (queries is None or queries > FEW_QUERIES)
        self.halves = Halves.of(self.keys) if worthwhile else None
        self.balance = cache.balance if queries is None else None

    def _sort(self, labels: Tensor) -> Labels:
        if (labels[1:] < labels[:-1]).any():
            labels, order = labels.sort(stable=True)
            self.keys = self.keys[order]
        classes = torch.arange(self.cache.num_classes + 1, device=labels.device)
        offsets = torch.searchsorted(labels, classes)
        blocks = torch.cat([offsets[:: self.class_block], offsets[-1:]]).diff()
        return Labels(labels.int(), offsets, int(blocks.max()))

    def error_bound(self, precision: str) -> float:
        return GPU_BOUND if precision == "high" else FLOAT32_BOUND

    def _suspect(self, result: Tensor) -> bool:
        return not self.sound or super()._suspect(result)

    def _context(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def _block_size(self, formula: Formula, precision: str) -> int:
        count, dim = self.keys.shape
        size = ROW_ELEMENTS // max(dim, self.cache.num_classes)
        if formula.refactor or self.labels is None:
            half = self.cache.dense is None and self._refactor_halves(formula, precision)
            row_bytes = kernels.slab_tiles(count)[1] * TILE_KEYS * (2 if half else 4)
            size = min(size, WEIGHT_BYTES // row_bytes)
        return size // 128 * 128 or size

    def _refactor_halves(self, formula: Formula, precision: str) -> Halves | None:
        halves = self.halves if precision == "high" else None
        return halves if halves and halves.serve_refactor(formula) else None

    def _one_pass(self, queries: int) -> bool:
        return queries * self.keys.numel() <= self.tuning.one_pass_work

    def _attend(
        self, query: Tensor, formula: Formula, precision: str
    ) -> tuple[Partials, Rows | None]:
        """CQR's partial sums, and the queries' rows if that needed them."""
        tuning, keys, tau = self.tuning, self.keys, formula.tau
        if self._one_pass(len(query)):
            return kernels.attend_in_one_pass(
                tuning, query, formula.normalize, keys, keys, tau
            ), None
        halves = self._refactor_halves(formula, precision)
        rows = kernels.ready_rows(query, formula.normalize, halves)
        noise = halves.noise(formula) if halves else Noise()
        return kernels.attend_in_two_passes(tuning, rows, keys, keys, tau, halves, noise), rows

    def _refactor_block(self, query: Tensor, formula: Formula, precision: str, out: Tensor) -> None:
        partials, _ = self._attend(query, formula, precision)
        kernels.ready_rows(query, formula.normalize, None, partials, out)

    def _cache_halves(self, query: Tensor, formula: Formula, precision: str) -> Halves | None:
        if precision != "high" or self.halves is None or self.labels is None:
            return None
        unit = formula.normalize or formula.refactor  # always so for an adapter
        length = 1.0 if unit else float(query.norm(dim=1).nan_to_num(0).max())
        return self.halves if self.halves.serve_cache_term(formula, length) else None

    def _logits_block(
        self, query: Tensor, formula: Formula, precision: str, out: Tensor, ranking: bool
    ) -> Tensor | None:
        if (extents := self._launch(query, formula, precision, out, ranking)) is None:
            return None
        if self.cache.text is None:
            self._rebase(out, extents)
            return out.abs().amax(dim=1)
        return extents.amax(dim=1) + 0 * out[:, 0]  # the kernel's maximum drops NaN

    def _rebase(self, out: Tensor, peaks: Tensor) -> Tensor:
        """Brings each block of classes from its own peak to the row's, and returns that."""
        peak = peaks.amax(dim=1, keepdim=True)
        factors = torch.exp2(peaks - peak).repeat_interleave(self.class_block, dim=1)
        out *= factors[:, : out.shape[1]]
        return peak

    def _launch(
        self, query: Tensor, formula: Formula, precision: str, out: Tensor, ranking: bool
    ) -> Tensor | None:
        """Writes the logits, and for `ranking` returns the extents of finish_logits.py."""
        cache, tuning, (count, classes) = self.cache, self.tuning, out.shape
        halves = self._cache_halves(query, formula, precision)
        partials, raw = (
            self._attend(query, formula, precision) if formula.refactor else (None, None)
        )
        z = text_query = kernels.ready_rows(query, formula.normalize, halves, partials)
        del partials
        if formula.raw_text and formula.refactor and cache.text is not None:
            text_query = raw or kernels.ready_rows(query, formula.normalize, None)

        relative = ranking and cache.text is None
        extents = out.new_empty((count, ceil_div(classes, self.class_block))) if ranking else None
        closing = Finish(
            shifts=z.shifts,
            balance=self.balance if formula.balance else None,
            text_query=text_query.floats,
            text=cache.text,
            text_bias=cache.text_bias,
            logits=out,
            extents=extents,
            gain=formula.beta * LOG2_E,
            alpha=formula.alpha,
            logit_scale=formula.logit_scale,
        )
        constants = {
            "RELATIVE": relative,
            "D": query.shape[1],
            "C": classes,
            "BLOCK_C": self.class_block,
        }
        if self.labels is not None:
            kernels.logits_by_label(tuning, z, self.keys, halves, self.labels, closing, constants)
        else:
            kernels.finish(self._times_values(z, formula.beta), closing, constants)
        return extents

    def exact(self) -> Packed:
        return TorchPacked(self.cache)

    def attend(self, query: Tensor, formula: Formula, precision: str) -> Partial:
        out = Partial.empty(query, query.shape[1])
        with self._context(query.device):
            for rows in self._blocks(query, formula, precision):
                sums, peaks = self._attend(query[rows], formula, precision)[0][:2]
                parts = map(Partial, peaks.expand(sums.shape[:2])[..., None], sums)
                out.peak[rows], out.total[rows] = merge(parts)[:2]
        return out

    def vote(self, z: Tensor, formula: Formula, precision: str) -> Partial:
        out = Partial.empty(z, self.cache.num_classes)
        with self._context(z.device):
            for rows in self._blocks(z, formula, precision):
                extents = self._launch(z[rows], formula, precision, out.total[rows], ranking=True)
                assert extents is not None
                out.peak[rows] = self._rebase(out.total[rows], extents)
        return out

    def vote_at_nodes(self, z: Tensor, nodes: Tensor) -> Partial:
        return TorchPacked(self.cache).vote_at_nodes(z, nodes)

    def count_correct(self, query: Tensor, formula: Formula, grid: Grid, targets: Tensor) -> Tensor:
        if self.labels is None:
            return TorchPacked(self.cache).count_correct(query, formula, grid, targets)
        grid, size = grid.to(query.device), gpu_search.block_size(self.cache, grid)
        counts = targets.new_zeros((len(grid.betas), len(grid.alphas)))
        with self._context(query.device):
            for first in range(0, len(query), size):
                block, own = query[first : first + size], targets[first : first + size]
                z = raw = kernels.ready_rows(block, formula.normalize, None).floats
                if formula.refactor:
                    z = self.refactor(block, formula, "highest")[0]
                rows = z, raw if formula.raw_text else z
                counts += gpu_search.count_block(
                    self.cache, self.keys, self.labels, *rows, formula, grid, own
                )
        return counts

    def _times_values(self, z: Rows, beta: float) -> Partials:
        values = self.cache.dense
        assert values is not None
        if self._one_pass(len(z.floats) * ceil_div(values.shape[1], self.keys.shape[1])):
            return kernels.attend_in_one_pass(self.tuning, z.floats, False, self.keys, values, beta)
        return kernels.attend_in_two_passes(self.tuning, z, self.keys, values, beta, None, Noise())

"""The search's launches, for a cache with labels."""

import torch
from torch import Tensor

from pointtfa_fast.backends import gpu_launch
from pointtfa_fast.backends.base import Cache
from pointtfa_fast.backends.gpu_launch import Labels, ceil_div
from pointtfa_fast.backends.grid import MAX_NODES, Grid
from pointtfa_fast.backends.partial import LOG2_E
from pointtfa_fast.settings import Formula
from pointtfa_fast.triton_kernels.search_bounds import search_bounds
from pointtfa_fast.triton_kernels.search_products import search_products
from pointtfa_fast.triton_kernels.search_sums import search_sums

BLOCK_ELEMENTS = 2**24
"""The most that a block's affinities, or its class sums, hold."""


def block_size(cache: Cache, grid: Grid) -> int:
    widest = max(*cache.keys.shape, cache.num_classes * MAX_NODES, 8 * len(grid.betas))
    return max(1, BLOCK_ELEMENTS // max(widest, 4096))


def _products(a: Tensor, b: Tensor, gain: float, bias: Tensor | None = None) -> Tensor:
    out = a.new_empty((len(a), len(b)))
    blocks = ceil_div(len(b), 64), ceil_div(len(a), 64)
    gpu_launch.launch(
        search_products,
        blocks,
        a,
        b,
        bias,
        out,
        len(a),
        len(b),
        gain,
        D=a.shape[1],
        BLOCK=64,
        num_warps=8,
        num_stages=2,
    )
    return out


def count_block(
    cache: Cache,
    keys: Tensor,
    labels: Labels,
    z: Tensor,
    text_query: Tensor,
    formula: Formula,
    grid: Grid,
    targets: Tensor,
) -> Tensor:
    count, classes, betas = len(z), cache.num_classes, len(grid.betas)
    width = 16 if len(grid.nodes) <= 16 else MAX_NODES
    nodes = torch.nn.functional.pad(grid.nodes, (0, width - len(grid.nodes)))
    mixing = torch.nn.functional.pad(grid.mixing, (0, 0, 0, width - len(grid.nodes)))

    affinities = _products(z, keys, LOG2_E)
    peaks, sums = affinities.amax(dim=1), z.new_empty((count, classes, width))
    gpu_launch.launch(
        search_sums,
        (classes, ceil_div(count, 8)),
        *(affinities, peaks, labels.offsets, cache.balance if formula.balance else None),
        *(nodes, sums, count, len(keys)),
        NODES=width,
        BLOCK_Q=8,
        BLOCK_S=16,
        num_warps=4,
        maxnreg=128,
    )
    del affinities

    text_term = None
    if cache.text is not None:
        text_term = _products(text_query, cache.text, formula.logit_scale, cache.text_bias)
    rivals = None if cache.excluded is None else (~cache.excluded).int()
    lows, highs = z.new_empty((count, betas)), z.new_empty((count, betas))
    gpu_launch.launch(
        search_bounds,
        (count, ceil_div(betas, 64)),
        *(sums, text_term, rivals, targets, mixing, lows, highs, classes, betas),
        NODES=width,
        BLOCK_C=32,
        BLOCK_B=64,
        num_warps=4,
        num_stages=1,
        maxnreg=255,
    )
    return grid.count(lows, highs, None if text_term is None else peaks / LOG2_E)

"""sums[q, c, n] = the sum over class c's keys of 2^(nodes[n] * (affinity - the query's peak)).

A program takes one class and BLOCK_Q queries at every node, BLOCK_S keys at a time, so each
affinity is read once for all the betas.
"""

import triton
import triton.language as tl

from .common import block_range


@triton.jit(do_not_specialize=["queries", "key_count"])
def search_sums(
    affinities: tl.tensor,  # [Q, S], in base 2, with keys sorted by class
    peaks: tl.tensor,  # [Q]
    offsets: tl.tensor,  # [C + 1]
    balance: tl.tensor,  # [C], or None
    nodes: tl.tensor,  # [NODES]
    sums: tl.tensor,  # [Q, C, NODES]
    queries: tl.tensor,
    key_count: tl.tensor,
    NODES: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> None:
    label, node = tl.program_id(0), tl.arange(0, NODES)
    rows = block_range(tl.program_id(1), BLOCK_Q)
    valid = rows < queries
    peak = tl.load(peaks + rows, mask=valid, other=0.0)
    betas = tl.load(nodes + node)
    end = tl.load(offsets + label + 1)
    total = tl.zeros((BLOCK_Q, NODES, BLOCK_S), tl.float32)
    for first in range(tl.load(offsets + label), end, BLOCK_S):
        key_rows = tl.cast(first, tl.int64) + tl.arange(0, BLOCK_S)
        mask = valid[:, None] & (key_rows < end)[None, :]
        x = tl.load(affinities + rows[:, None] * key_count + key_rows[None, :], mask, other=0.0)
        weights = tl.exp2((x - peak[:, None])[:, None, :] * betas[None, :, None])
        total += tl.where(mask[:, None, :], weights, 0.0)
    result = tl.sum(total, axis=2)
    if balance is not None:
        result *= tl.load(balance + label)
    places = (rows * tl.num_programs(0) + label)[:, None] * NODES + node[None, :]
    tl.store(sums + places, result, mask=valid[:, None])

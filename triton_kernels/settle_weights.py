"""Between attention's two passes, for one query a program: bring its tiles to one peak.

tau magnifies float16's rounding past the accuracy contract where a few keys hold the attention.
So the heaviest keys are taken out of the weights, scored again in float32 and summed here, until
the rest hold no more mass than their noise allows. That sum also takes the rest's share of the
keys' mean, since the second pass adds only centred keys.
"""

import triton
import triton.language as tl

from .common import NO_PEAK, WEIGHT_BITS


@triton.jit
def _level(masses: tl.tensor, allowed: tl.tensor) -> tl.tensor:
    """About the highest cap on each tile's mass that leaves no more than `allowed` in all."""
    level = allowed / masses.shape[0]
    for power in tl.static_range(5):
        higher = level * (2.0 ** (4.0 / 2**power))
        level = tl.where(tl.sum(tl.minimum(masses, higher)) <= allowed, higher, level)
    return tl.where(tl.sum(masses) <= allowed, float("inf"), level)


@triton.jit(do_not_specialize=["first_key", "stride", "tiles"])
def settle_weights(
    weights: tl.tensor,  # [Q, tiles * BLOCK_S]
    tile_peaks: tl.tensor,  # [Q, tiles]
    tile_masses: tl.tensor,  # [Q, tiles]
    tile_factors: tl.tensor,  # [Q, tiles], written
    peaks: tl.tensor,  # [Q], over the slabs so far
    masses: tl.tensor,  # [Q], likewise
    decays: tl.tensor,  # [Q], written: what brings the earlier slabs' sums to the new peak
    heavy_sums: tl.tensor,  # [Q, D], or None if the weights are exact
    query: tl.tensor,  # [Q, D], float32
    radii: tl.tensor,
    keys: tl.tensor,  # [S, D], float32
    centre: tl.tensor,
    first_key: tl.tensor,
    stride: tl.tensor,
    tiles: tl.tensor,
    gain: tl.tensor,
    usual_radius: tl.tensor,  # from here on, the fields of Noise in gpu_halves.py
    widest_radius: tl.tensor,
    score_noise: tl.tensor,
    weight_noise: tl.tensor,
    sharpness: tl.tensor,
    allowed_error: tl.tensor,
    D: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MAX_TILES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    later = first_key > 0
    tile = tl.arange(0, MAX_TILES)
    own_peaks = tl.load(tile_peaks + row * tiles + tile, mask=tile < tiles, other=NO_PEAK)
    earlier_peak = tl.load(peaks + row, mask=later, other=NO_PEAK)
    peak = tl.maximum(earlier_peak, tl.max(own_peaks))
    decay = tl.exp2(earlier_peak - peak)
    factors = tl.exp2(own_peaks - peak)
    own_masses = tl.load(tile_masses + row * tiles + tile, mask=tile < tiles, other=0.0) * factors
    earlier_mass = tl.load(masses + row, mask=later, other=0.0) * decay
    mass = tl.sum(own_masses)
    # Several warps may read one value, so a barrier comes before each store that replaces one.
    tl.debug_barrier()
    tl.store(tile_factors + row * tiles + tile, factors * 2.0**WEIGHT_BITS, mask=tile < tiles)
    tl.store(peaks + row, peak)
    tl.store(masses + row, earlier_mass + mass)
    tl.store(decays + row, decay)

    if heavy_sums is not None:
        columns = tl.arange(0, BLOCK_D)
        inside = columns < D
        q = tl.load(query + row * D + columns, mask=inside, other=0.0)
        total = tl.zeros_like(q)
        if later:
            total = tl.load(heavy_sums + row * D + columns, mask=inside, other=0.0) * decay
        # Noisy scores misplace about noise * share of the weight. At worst, with attention split
        # between two classes, the logits then move by `response` times as much. A query attends
        # to keys that lie about as far from the centre as it does.
        radius = tl.load(radii + row)
        key_radius = tl.maximum(usual_radius, tl.minimum(radius, widest_radius))
        noise = score_noise * radius * key_radius + weight_noise
        response = (sharpness * key_radius + 1) * key_radius
        # Each slab may spend on its own mass and on its part of the earlier slabs'.
        share = allowed_error / (noise * response * tl.minimum(stride, 2))
        level = _level(own_masses, share * (mass + earlier_mass / stride))
        light_mass = tl.sum(tl.where(own_masses > level, 0.0, own_masses))
        places = tl.arange(0, BLOCK_S)
        while tl.max(own_masses) > level:
            heavy_tile = tl.argmax(own_masses, axis=0)
            factor = tl.sum(tl.where(tile == heavy_tile, factors, 0.0))
            own = weights + (row * tiles + heavy_tile) * BLOCK_S + places
            left = tl.load(own).to(tl.float32)
            while tl.sum(left) * factor > level:
                place = tl.argmax(left, axis=0)
                key_row = first_key + (heavy_tile.to(tl.int64) * BLOCK_S + place) * stride
                k = tl.load(keys + key_row * D + columns, mask=inside, other=0.0)
                total += tl.exp2(tl.minimum(tl.sum(q * k) * gain - peak, 60.0)) * k
                left = tl.where(places == place, 0.0, left)
            tl.debug_barrier()
            tl.store(own, left)
            light_mass += tl.sum(left) * factor
            own_masses = tl.where(tile == heavy_tile, 0.0, own_masses)
        total += light_mass * tl.load(centre + columns, mask=inside, other=0.0)
        tl.debug_barrier()
        tl.store(heavy_sums + row * D + columns, total, mask=inside)

"""The keys in float16 about their mean, and when that is exact enough."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pointtfa_fast.backends.base import GPU_BOUND
from pointtfa_fast.settings import Formula
from pointtfa_fast.triton_kernels.common import HALF_LENGTH

ROUNDING = 2.9e-4
"""The relative deviation of a product of two numbers, each rounded to float16."""


class Noise(NamedTuple):
    """What settle_weights needs to judge how much attention may keep its float16 scores."""

    usual_radius: float = 0.0
    widest_radius: float = 0.0
    score_noise: float = 0.0  # in nats, for a query and a key at radius 1
    weight_noise: float = 0.0
    sharpness: float = 0.0
    allowed_error: float = 0.0  # one standard deviation


@dataclass(frozen=True)
class Halves:
    keys: Tensor  # [S, D]: key = centre + step * this
    step: float
    centre: Tensor  # [D]
    biases: Tensor  # [S]: centre . (key - centre)
    centre_length: float
    shortest: float  # key
    widest: float  # centred key
    radius: float  # the usual length of a centred key
    alignment: float  # the mean squared cosine of centred keys: 1 / their effective rank
    # The root of the sum of a centred key's fourth powers, which sets the rounding of its product
    # with a similar row. It is larger where a few entries dominate.
    usual_spikiness: float
    most_spikiness: float

    @classmethod
    def of(cls, keys: Tensor) -> "Halves | None":
        """None for keys of extreme length."""
        centre = keys.mean(dim=0)
        blocks = keys.split(max(1, 2**23 // keys.shape[1]))
        lengths = torch.linalg.vector_norm(keys, dim=1)
        radii, spikiness, biases = map(
            torch.cat, zip(*(_measure(b - centre, centre) for b in blocks), strict=True)
        )
        sample = torch.nn.functional.normalize(keys[:: -(-len(keys) // 256)] - centre, dim=1)
        figures = {
            "centre_length": centre.norm(),
            "shortest": lengths.min(),
            "longest": lengths.max(),
            "widest": radii.max().clamp(min=1e-9),
            "radius": radii.square().mean().sqrt().clamp(min=1e-9),
            "alignment": (sample.double() @ sample.double().T).square().mean().float(),
            "usual_spikiness": spikiness.square().mean().sqrt(),
            "most_spikiness": spikiness.max(),
        }
        known = dict(zip(figures, torch.stack([*figures.values()]).tolist(), strict=True))
        if not 1e-3 < known["shortest"] <= known.pop("longest") < 1e3:
            return None
        step = known["widest"] / HALF_LENGTH.value
        halves = torch.empty_like(keys, dtype=torch.float16)
        for block, out in zip(blocks, halves.split(len(blocks[0])), strict=True):
            out.copy_((block - centre).div_(step))
        return cls(halves, step, centre, biases, **known)

    def serve_cache_term(self, formula: Formula, query_length: float) -> bool:
        noise = ROUNDING * self.most_spikiness * max(1, query_length / self.shortest)
        return 5 * noise * formula.beta <= 0.7 * GPU_BOUND

    def serve_refactor(self, formula: Formula) -> bool:
        # Keys with no common direction can cancel, if attention is flat or they span few
        # dimensions, and a short sum magnifies every rounding.
        spread_out = formula.tau * self.radius**2 < 30 or self.alignment > 0.15
        cancels = spread_out and self.centre_length < 0.5 * self.radius
        coarse = formula.tau * ROUNDING * self.most_spikiness > 0.05
        return not (cancels or coarse) and self.serve_cache_term(formula, self.shortest)

    def noise(self, formula: Formula) -> Noise:
        return Noise(
            usual_radius=self.radius,
            widest_radius=self.widest,
            score_noise=formula.tau * ROUNDING * self.usual_spikiness / self.radius**2,
            weight_noise=ROUNDING,
            sharpness=0.5 * max(formula.beta, 10),
            allowed_error=0.7 * GPU_BOUND / 4 * self.shortest,
        )


def _measure(centred: Tensor, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    norm = torch.linalg.vector_norm
    return norm(centred, dim=1), norm(centred.square(), dim=1), (centred * centre).sum(dim=1)

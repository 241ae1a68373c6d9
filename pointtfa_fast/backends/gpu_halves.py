"""The keys in float16 about their mean, and when that is exact enough."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pointtfa_fast.settings import Formula
from pointtfa_fast.triton_kernels.common import HALF_LENGTH

BOUND = 5e-3
"""The worst error of a row with precision="high"."""
ROUNDING = 2.9e-4
"""The relative deviation of a product of two numbers, each rounded to float16."""


@dataclass(frozen=True)
class Halves:
    keys: Tensor  # [S, D]: key = centre + step * this
    step: float
    centre: Tensor  # [D]
    biases: Tensor  # [S]: centre . (key - centre)
    centre_length: float
    shortest: float  # key
    radius: float  # the usual length of a centred key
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
        figures = [centre.norm(), *lengths.aminmax(), radii.max(), radii.square().mean().sqrt()]
        figures += [spikiness.square().mean().sqrt(), spikiness.max()]
        centre_length, shortest, longest, widest, radius, usual, most = torch.stack(
            figures
        ).tolist()
        if not 1e-3 < shortest <= longest < 1e3:
            return None
        step = max(widest, 1e-9) / HALF_LENGTH.value
        halves = torch.empty_like(keys, dtype=torch.float16)
        for block, out in zip(blocks, halves.split(len(blocks[0])), strict=True):
            out.copy_((block - centre).div_(step))
        return cls(
            halves, step, centre, biases, centre_length, shortest, max(radius, 1e-9), usual, most
        )

    def serve_cache_term(self, formula: Formula, query_length: float) -> bool:
        noise = ROUNDING * self.most_spikiness * max(1, query_length / self.shortest)
        return 5 * noise * formula.beta <= 0.7 * BOUND

    def serve_refactor(self, formula: Formula) -> bool:
        # Flat attention over keys with no common direction leaves a short sum, which magnifies the
        # rounding of the weights.
        cancels = formula.tau * self.radius**2 < 30 and self.centre_length < 0.5 * self.radius
        coarse = formula.tau * ROUNDING * self.most_spikiness > 0.05
        return not (cancels or coarse) and self.serve_cache_term(formula, self.shortest)

    def light_share(self, formula: Formula) -> float:
        """The share of a query's attention that may keep its float16 scores.

        Noisy scores misplace about noise × that share of the weight. At worst, with attention
        split between two classes, the logits then move by `response` times as much.
        """
        noise = math.hypot(formula.tau * ROUNDING * self.usual_spikiness, ROUNDING)
        response = (0.35 * max(formula.beta, 10) * self.radius + 1) * self.radius / self.shortest
        return 0.7 * BOUND / (4 * noise * response)


def _measure(centred: Tensor, centre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    norm = torch.linalg.vector_norm
    return norm(centred, dim=1), norm(centred.square(), dim=1), (centred * centre).sum(dim=1)

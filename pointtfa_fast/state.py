"""An adapter's tensors. Users can replace, cast or load them, so they are checked again here."""

from typing import NamedTuple

import torch
from torch import Tensor

from pointtfa_fast import checks
from pointtfa_fast.settings import Settings

JOINT_SCALE = 100.0
"""The logit_scale that back ends see when the text has the discriminant added in."""


class State(NamedTuple):
    text_weights: Tensor | None = None  # [C, D]
    keys: Tensor | None = None  # [S, D], sorted by class
    class_sizes: Tensor | None = None  # [C], where the keys have labels
    dense_values: Tensor | None = None  # [S, C], where the values are not one-hot
    discriminant_weights: Tensor | None = None  # [C, D + 1], with the biases last
    # Where `keys` is a support set too large to copy, as it was given:
    source_scales: Tensor | None = None  # [S]: what brings each row to unit length
    source_labels: Tensor | None = None  # [S]

    @property
    def device(self) -> torch.device:
        """Where queries go. Keys that stream may lie elsewhere."""
        return next(
            x for x in (self.class_sizes, self.dense_values, self.keys) if x is not None
        ).device

    def check_settings(self, settings: Settings) -> None:
        text = self.text_weights
        if text is not None and settings.num_classes not in (None, len(text)):
            raise ValueError(
                f"num_classes is {settings.num_classes} but text_weights has {len(text)} rows; "
                "leave num_classes out"
            )
        if settings.balance and (self.dense_values is not None or settings.values == "ridge"):
            raise ValueError(
                "balance=True needs one-hot values, not dense or ridge ones; pass balance=False"
            )
        if settings.discriminant and self.keys is not None and self.discriminant_weights is None:
            raise ValueError(
                f"discriminant is {settings.discriminant:g}, but the cache was fitted without one; "
                "pass discriminant= to a new Adapter and fit that"
            )
        if (names := settings.class_names) is not None and self.classes not in (None, len(names)):
            raise ValueError(
                f"class_names has {len(names)} names but there are {self.classes} classes"
            )

    @property
    def classes(self) -> int | None:
        if self.dense_values is not None:
            return self.dense_values.shape[-1]
        known = self.text_weights if self.class_sizes is None else self.class_sizes
        return None if known is None else known.numel() if known.ndim < 2 else len(known)

    def values(self, keys: Tensor) -> Tensor:
        """The keys' labels or dense values."""
        if self.class_sizes is not None or self.dense_values is None:
            sizes = checks.class_sizes(self.class_sizes, keys, self.classes)
        if self.dense_values is not None:
            return checks.dense_values("dense_values", self.dense_values, keys)
        if self.source_labels is not None:
            return checks.labels("source_labels", self.source_labels, keys, len(sizes))[0]
        return torch.repeat_interleave(sizes, output_size=len(keys))

    def linear_term(self, settings: Settings, keys: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The weights and the bias of the text term, on the keys' device."""
        text, classes = self.text_weights, self.classes or 0
        if text is not None:
            text = checks.matrix("text_weights", text, "[C, D]")
            checks.text_matches(text, "keys", keys)
            if len(text) != classes:
                raise ValueError(
                    f"text_weights has {len(text)} rows but the cache has {classes} classes"
                )
            text = checks.unit_rows("text_weights", text.to(keys.device))
        if not settings.discriminant:
            return text, None
        # It is linear too, so it joins the text, and the two share one product.
        solved = checks.discriminant(self.discriminant_weights, keys, classes)
        weights = settings.discriminant / JOINT_SCALE * solved[:, :-1]
        if text is not None:
            weights += settings.logit_scale / JOINT_SCALE * text
        return weights.contiguous(), settings.discriminant * solved[:, -1]

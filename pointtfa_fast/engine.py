"""An adapter's tensors, and the packed copy of them that serves its calls."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pointtfa_fast import backends, checks
from pointtfa_fast.backends.base import Cache
from pointtfa_fast.ranking import Ranker
from pointtfa_fast.settings import Formula, Settings

JOINT_SCALE = 100.0
"""The logit_scale that back ends see when the text has the discriminant added in."""
COPY_ELEMENTS = 2**22
"""Queries that need converting are converted this much at a time."""


class State(NamedTuple):
    """An adapter's buffers. Users can replace, cast or load them, so they are checked again."""

    text_weights: Tensor | None  # [C, D]
    keys: Tensor | None  # [S, D], sorted by class
    class_sizes: Tensor | None  # [C], where the keys have labels
    dense_values: Tensor | None  # [S, C], where the values are not one-hot
    discriminant_weights: Tensor | None  # [C, D + 1], with the biases last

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

    def to_cache(self, settings: Settings) -> Cache:
        if self.keys is None:
            raise ValueError("the adapter has no cache yet; call fit(features, labels) first")
        keys = checks.float_rows(checks.embeddings("keys", self.keys), rescale=False)
        text = self.text_weights
        if text is not None:
            text = checks.matrix("text_weights", text, "[C, D]")
            checks.text_matches(text, "keys", keys)
            text = checks.unit_rows("text_weights", text.to(keys.device))
        if self.dense_values is not None:
            values = checks.dense_values("dense_values", self.dense_values, keys)
            classes = values.shape[1]
        else:
            sizes = checks.class_sizes(self.class_sizes, keys)
            values, classes = torch.repeat_interleave(sizes, output_size=len(keys)), len(sizes)
        if text is not None and len(text) != classes:
            raise ValueError(
                f"text_weights has {len(text)} rows but the cache has {classes} classes; fit again"
            )
        excluded = bias = None
        if text is None and self.class_sizes is not None:
            excluded = checks.class_sizes(self.class_sizes, keys, classes) == 0
        if settings.discriminant:
            # It is linear too, so it joins the text, and the two share one product.
            solved = checks.discriminant(self.discriminant_weights, keys, classes)
            weights = settings.discriminant / JOINT_SCALE * solved[:, :-1]
            text = weights if text is None else weights + settings.logit_scale / JOINT_SCALE * text
            text, bias = text.contiguous(), settings.discriminant * solved[:, -1]
        return Cache(keys, values, classes, text, bias, excluded)


class Engine:
    """Immutable, so threads can share it. It knows when the tensors that it packed have changed."""

    @torch.inference_mode(False)
    def __init__(self, state: State, settings: Settings, key_length: float | None) -> None:
        """`key_length` is the longest key's, if the keys are known to be sound."""
        # Tensors made in inference mode do not count their changes.
        self.state = State(*(x.clone() if x is not None and x.is_inference() else x for x in state))
        self.state.check_settings(settings)
        self.cache = self.state.to_cache(settings)
        if key_length is None:
            key_length = checks.longest_row("keys", self.cache.keys)
        self.backend = backends.choose(settings.backend, self.cache.keys.device)
        self.packed = self.backend.pack(self.cache)
        self.rank = Ranker(self.packed, key_length)
        self._stamps = [
            (name, tensor, None if tensor is None else tensor._version)
            for name, tensor in self.state._asdict().items()
        ]

    @staticmethod
    def packing(settings: Settings) -> tuple[object, ...]:
        """The settings that the packed copy depends on."""
        return (
            settings.backend,
            settings.discriminant,
            settings.discriminant and settings.logit_scale,
        )

    @staticmethod
    def formula(settings: Settings) -> Formula:
        formula = settings.formula
        return formula._replace(logit_scale=JOINT_SCALE) if settings.discriminant else formula

    def logits(self, queries: Tensor, formula: Formula, precision: str, first: int = 0) -> Tensor:
        """For [Q, D] queries of any dtype, numbered from `first`."""
        if queries.numel() > COPY_ELEMENTS and not (
            queries.dtype is torch.float32 and queries.is_contiguous()
        ):
            out = self.cache.keys.new_empty((len(queries), self.cache.num_classes))
            size = COPY_ELEMENTS // queries.shape[1]
            for start in range(0, len(queries), size):
                block = slice(start, start + size)
                out[block] = self.logits(queries[block], formula, precision, start)
            return out
        rows = checks.float_rows(queries, rescale=True)
        logits, suspect = self.packed.logits(rows, formula, precision)
        if suspect:
            checks.refuse_bad_rows("queries", rows, first=first)
            checks.refuse_overflow(logits, formula.beta)
        return logits

    def is_current(self, buffers: Mapping[str, Tensor | None]) -> bool:
        for name, tensor, version in self._stamps:
            if buffers[name] is not tensor or (tensor is not None and tensor._version != version):
                return False
        return True

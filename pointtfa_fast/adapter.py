"""`Adapter`: the whole method behind one object."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor

from pointtfa_fast import backends, checks, fitting, search, tuning
from pointtfa_fast.checks import Array
from pointtfa_fast.engine import Engine, State
from pointtfa_fast.fitting import Support
from pointtfa_fast.metrics import Evaluation
from pointtfa_fast.search import SearchResult
from pointtfa_fast.settings import Settings
from pointtfa_fast.tuning.report import TuneReport

T = TypeVar("T")


class _Setting(Generic[T]):
    """An attribute of an adapter that lives in its settings, and is checked when it is set."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, adapter: "Adapter | None", owner: type | None = None) -> T:
        return cast(T, self) if adapter is None else getattr(adapter.settings, self.name)

    def __set__(self, adapter: "Adapter", value: T) -> None:
        change: dict[str, Any] = {self.name: value}
        adapter._configure(dataclasses.replace(adapter.settings, **change))


class Adapter(torch.nn.Module):
    """PointTFA: `logit_scale · z Wᵀ + alpha · exp(beta · (z Kᵀ − 1)) L`, for refactored queries z.

    Every setting is also an attribute. `shots`, `select`, `init`, `values`, `num_classes`,
    `seed`, `ridge_lambda`, `ridge_text` and `shrinkage` shape the cache, so they apply at the next
    `fit`; the others apply at once.

    Args:
        text_weights: The text classifier W, [C, D], or None to use the cache alone.
        shots: The most keys a class may have. None keeps the full support set.
        select: "kmeans" makes the keys centroids (RMC); "random" draws rows (plain few-shot).
        init: How K-means starts: "k-means++", or the paper's "random".
        values: With "onehot" each key votes for its own class; "ridge" solves for the votes.
        alpha: The weight of the cache term.
        beta: The sharpness of the cache term.
        tau: The sharpness of CQR's attention.
        logit_scale: The weight of the text term.
        refactor: Whether to use CQR. Without it z is the query, which is Tip-Adapter.
        zero_shot_query: Whether the text term sees the "refactored" or the "raw" query.
        balance: Whether to scale each class's sum by the mean class size over its own.
        num_classes: By default the rows of `text_weights`, or else the largest label plus one.
        precision: "high" or "highest".
        backend: "auto", or the name of a back end.
        seed: Decides K-means' start and the rows of `select="random"`.
        ridge_lambda: How strongly ridge values are held toward zero.
        ridge_text: The share of the text term that ridge values take as already explained.
        discriminant: The weight of a further, linear term: Gaussian discriminant analysis.
        shrinkage: How far its covariance is drawn toward a sphere.
    """

    shots = _Setting[int | None]()
    select = _Setting[str]()
    init = _Setting[str]()
    values = _Setting[str]()
    alpha = _Setting[float]()
    beta = _Setting[float]()
    tau = _Setting[float]()
    logit_scale = _Setting[float]()
    refactor = _Setting[bool]()
    zero_shot_query = _Setting[str]()
    balance = _Setting[bool]()
    num_classes = _Setting[int | None]()
    precision = _Setting[str]()
    backend = _Setting[str]()
    seed = _Setting[int]()
    ridge_lambda = _Setting[float]()
    ridge_text = _Setting[float]()
    discriminant = _Setting[float]()
    shrinkage = _Setting[float]()

    settings: Settings
    text_weights: Tensor | None
    keys: Tensor | None
    class_sizes: Tensor | None
    dense_values: Tensor | None
    discriminant_weights: Tensor | None
    report: TuneReport | None = None

    def __init__(
        self,
        text_weights: Array | None = None,
        *,
        shots: int | None = 16,
        select: str = "kmeans",
        init: str = "k-means++",
        values: str = "onehot",
        alpha: float = 20.0,
        beta: float = 10.0,
        tau: float = 100.0,
        logit_scale: float = 100.0,
        refactor: bool = True,
        zero_shot_query: str = "refactored",
        balance: bool = False,
        num_classes: int | None = None,
        precision: str = "high",
        backend: str = "auto",
        seed: int = 0,
        ridge_lambda: float = 0.1,
        ridge_text: float = 1.0,
        discriminant: float = 0.0,
        shrinkage: float = 0.1,
    ) -> None:
        arguments = locals()
        super().__init__()
        self._engine: Engine | None = None
        for name in State._fields:
            self.register_buffer(name, None)
        if text_weights is not None:
            with torch.inference_mode(False):
                text = checks.matrix("text_weights", text_weights, "[C, D]")
                checks.class_count("text_weights", len(text))
                self.text_weights = checks.unit_rows("text_weights", text)
        self._configure(
            Settings(**{f.name: arguments[f.name] for f in dataclasses.fields(Settings)})
        )

    @classmethod
    def from_cache(
        cls,
        cache_keys: Array,
        cache_values: Array,
        text_weights: Array | None = None,
        **settings: Any,
    ) -> "Adapter":
        """An adapter for a finished cache in the authors' layout: [D, S], [S, C] and [D, C].

        `shots` defaults to None, and keys are used as given, whatever their length.
        """
        keys, values, text = checks.authors_layout(cache_keys, cache_values, text_weights)
        settings.setdefault("shots", None)
        adapter = cls(text, **settings)
        names, own = ("cache_keys.T", "cache_values"), adapter.settings
        return adapter._fit(
            Support.checked(names, keys, values, adapter.text_weights, own, True), own
        )

    def fit(self, features: Array, labels: Array) -> "Adapter":
        """Builds the cache from features [S, D] and labels [S], on the features' device.

        `labels` may also be one-hot or, with `shots=None`, any matrix of values [S, C].
        """
        names, settings = ("features", "labels"), self.settings
        return self._fit(
            Support.checked(names, features, labels, self.text_weights, settings), settings
        )

    def forward(self, queries: Array) -> Tensor:
        """Float32 logits [..., C] for queries [..., D]."""
        engine, settings = self._ready(), self.settings
        queries = checks.queries("queries", queries, engine.cache.keys)
        rows = queries if queries.ndim == 2 else queries.reshape(-1, queries.shape[-1])
        logits = engine.logits(rows, engine.formula(settings), settings.working_precision)
        return logits if queries.ndim == 2 else logits.view(*queries.shape[:-1], logits.shape[1])

    def predict(self, queries: Array, *, progress: bool = False) -> Tensor:
        """Int64 labels [...] for queries [..., D], with near ties redone at higher precision."""
        engine, settings = self._ready(), self.settings
        queries = checks.queries("queries", queries, engine.cache.keys)
        rows = queries if queries.ndim == 2 else queries.reshape(-1, queries.shape[-1])
        labels = engine.rank(
            rows, engine.formula(settings), settings.working_precision, None, progress
        ).labels
        return labels if queries.ndim == 2 else labels.view(queries.shape[:-1])

    def evaluate(self, queries: Array, labels: Array, *, progress: bool = False) -> Evaluation:
        """The accuracy of `predict` against labels [...]. `progress` shows a bar on long runs."""
        (engine, rows, targets), settings = self._labelled(queries, labels), self.settings
        ranking = engine.rank(
            rows, engine.formula(settings), settings.working_precision, targets, progress
        )
        assert ranking.places is not None
        return Evaluation.from_places(ranking.places, targets, engine.cache.num_classes)

    def search(
        self, queries: Array, labels: Array, betas: Array | None = None, alphas: Array | None = None
    ) -> SearchResult:
        """The accuracy at every beta and alpha; by default the authors' 200 × 20. Changes nothing.

        A best point found on the test labels flatters the result. `tune` needs none.
        """
        engine, rows, targets = self._labelled(queries, labels)
        return search.search(engine, self.settings, rows, targets, betas, alphas)

    def tune(
        self,
        features: Array,
        labels: Array,
        *,
        validation: tuple[Array, Array] | None = None,
        **pinned: Any,
    ) -> "Adapter":
        """Chooses settings on held-out rows of this support set, fits, and leaves a `report`.

        `validation` is (features, labels) to score instead. Settings given here are kept as they
        are; so are the adapter's own `shots`, `select`, `init`, `seed`, `precision` and `backend`.
        """
        if unknown := [name for name in pinned if not hasattr(self.settings, name)]:
            names = ", ".join(field.name for field in dataclasses.fields(Settings))
            raise TypeError(f"{unknown[0]} is not a setting; tune can pin {names}")
        settings = dataclasses.replace(self.settings, **{**tuning.PAPER, **pinned})
        State(self.text_weights, None, None, None, None).check_settings(settings)
        support = Support.checked(
            ("features", "labels"), features, labels, self.text_weights, settings
        )
        if support.values.ndim == 2:
            raise ValueError("labels is a matrix that is not one-hot; tune needs one class a row")
        held = (
            None
            if validation is None
            else checks.validation(validation, support.rows, support.classes)
        )
        settings, report = tuning.choose(support, settings, pinned, held)
        self._fit(support, settings).report = report
        return self

    @property
    def key_labels(self) -> Tensor | None:
        """The label of each row of `keys`, or None if the cache was given dense values."""
        sizes = self._ready().state.class_sizes
        return None if sizes is None else torch.repeat_interleave(sizes)

    @property
    def active_backend(self) -> str:
        """The name of the back end that serves the fitted cache."""
        return self._ready().backend.name

    @property
    def error_bound(self) -> float:
        """The most that a row of logits may be off, as a share of its scale, as it is now set."""
        return self._ready().rank.error_bound(self.settings.formula, self.precision)

    def extra_repr(self) -> str:
        shown = dataclasses.asdict(self.settings)
        if self.keys is not None:
            shown = {"keys": list(self.keys.shape), **shown}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())

    @torch.inference_mode(False)
    def _fit(self, support: Support, settings: Settings) -> "Adapter":
        state = fitting.build(support, settings)
        self._adopt(state, settings, key_length=None if support.as_given else 1.0)
        self.report = None
        return self

    def _labelled(self, queries: Array, labels: Array) -> tuple[Engine, Tensor, Tensor]:
        """The engine, [Q, D] queries and their labels."""
        engine = self._ready()
        queries = checks.queries("queries", queries, engine.cache.keys)
        targets, _ = checks.labels("labels", labels, queries, engine.cache.num_classes)
        return engine, queries.reshape(-1, queries.shape[-1]), targets

    def _state(self) -> State:
        return State(**self._buffers)

    def _adopt(self, state: State, settings: Settings, key_length: float | None = None) -> Engine:
        """Packs first, so that a refusal leaves the adapter as it was."""
        engine = Engine(state, settings, key_length)
        self._buffers.update(engine.state._asdict())
        self.settings, self._engine = settings, engine
        return engine

    def _configure(self, settings: Settings) -> None:
        backends.check_name(settings.backend)
        state = self._state()
        state.check_settings(settings)
        if state.keys is not None and Engine.packing(settings) != Engine.packing(self.settings):
            self._adopt(state, settings)
        self.settings = settings

    def _ready(self) -> Engine:
        engine = self._engine
        if engine is not None and engine.is_current(self._buffers):
            return engine
        return self._adopt(self._state(), self.settings)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Adapter":
        super()._apply(fn, recurse)
        if self._engine is not None and not self._engine.is_current(self._buffers):
            self._engine = None
            # Packing waits for the GPU, which a call must not. A refusal is left for the call.
            if self.keys is not None and self.keys.is_cuda:
                with suppress(ValueError):
                    self._ready()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_engine": None}

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        # The saved cache need not have this one's shapes, and this adapter need not be fitted.
        if prefix + "keys" in state_dict:
            own = [tensor for tensor in self._state() if tensor is not None]
            device = (own[0] if own else state_dict[prefix + "keys"]).device
            saved = (state_dict.get(prefix + name) for name in State._fields)
            with torch.inference_mode(False):
                copies = (x if x is None else x.detach().to(device, copy=True) for x in saved)
                self._adopt(State(*copies), self.settings)
        super()._load_from_state_dict(state_dict, prefix, *rest)

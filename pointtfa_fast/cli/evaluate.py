"""`pointtfa-fast eval`."""

import argparse
import dataclasses
import json
import sys
from typing import Any

import torch
from torch import Tensor

from pointtfa_fast import checks, files
from pointtfa_fast.adapter import Adapter
from pointtfa_fast.cli import report
from pointtfa_fast.metrics import Evaluation
from pointtfa_fast.settings import Settings

TITLES = {"zero_shot": "Zero-shot", "no_refactor": "Cache without CQR", "pointtfa": "PointTFA"}


def run(options: argparse.Namespace) -> int:
    device = _device(options.device)
    timed = report.Stopwatch(device)
    with timed("load"):
        data = files.load(options.data, options.text, options.cache, options.split)
        support = checks.embeddings("support", data.support).to(device)
        query = checks.queries("query", checks.embeddings("query", data.query).to(device), support)
        classes = _count_classes(data)

    names = [field.name for field in dataclasses.fields(Settings)]
    settings = {name: getattr(options, name) for name in names if name in options}
    settings["num_classes"] = classes
    if data.cache:
        settings.setdefault("shots", None)
    with timed("fit"):
        as_given = data.cache is not None and _trained(support)
        if as_given:
            text = None if data.text is None else data.text.T
            adapter = Adapter.from_cache(support.T, data.support_labels, text, **settings)
        else:
            adapter = Adapter(data.text, **settings).fit(support, data.support_labels)

    results: dict[str, Evaluation] = {}

    def evaluate(stage: str, model: Adapter) -> None:
        with timed(stage):
            results[stage] = model.evaluate(query, data.query_labels, progress=sys.stderr.isatty())

    if data.text is not None:
        text_only = Adapter(data.text, alpha=0, refactor=False, backend=adapter.backend)
        evaluate("zero_shot", text_only.fit(support[:1], [0]))
    refactor, adapter.refactor = adapter.refactor, False
    evaluate("no_refactor", adapter)
    adapter.refactor = refactor
    if refactor:
        evaluate("pointtfa", adapter)

    assert adapter.keys is not None
    summary = {
        **_figures(results["pointtfa" if refactor else "no_refactor"]),
        "backend": adapter.active_backend,
        "kernels": report.describe_backend(adapter, device),
        "data": str(options.data),
        "cache": data.cache,
        "split": data.split,
        "support": len(support),
        "keys": len(adapter.keys),
        "keys_as_given": as_given,
        "dim": support.shape[1],
        "classes": classes,
        "text": data.text is not None,
        "settings": dataclasses.asdict(adapter.settings),
        "results": {stage: _figures(result) for stage, result in results.items()},
        "seconds": timed.seconds,
    }
    if options.json:
        print(json.dumps(summary))
    else:
        _print_summary(summary)
        report.print_accuracies({TITLES[s]: (r, timed.seconds[s]) for s, r in results.items()})
    return 0


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).add(1).device if name != "meta" else torch.device("")
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split("\n")[0].split(". ")[0]
        raise ValueError(f"--device {name} cannot be used ({cause}); try --device cpu") from None


def _count_classes(data: files.Embeddings) -> int:
    """Checks the labels under the names they have in the file."""
    known = None
    if data.text is not None:
        checks.text_matches(checks.matrix("text", data.text, "[C, D]"), "support", data.support)
        known = len(data.text)
    _, classes = checks.labels_or_values("support_labels", data.support_labels, data.support, known)
    if data.support_labels.ndim == 2 and data.support_labels.shape[1] > 1:
        known = classes
    return max(classes, checks.labels("query_labels", data.query_labels, data.query, known)[1])


def _trained(keys: Tensor) -> bool:
    """Whether a cache's keys are further from unit length than half precision leaves them."""
    return bool((torch.linalg.vector_norm(keys.float(), dim=1) - 1).abs().max() > 0.01)


def _figures(result: Evaluation) -> dict[str, float]:
    return {name: value for name, value in vars(result).items() if name != "per_class"}


def _print_summary(summary: dict[str, Any]) -> None:
    settings = {**summary["settings"], "shots": summary["settings"]["shots"] or "all"}
    shaping = {name: settings.pop(name) for name in ("shots", "select", "init", "seed")}
    del settings["backend"], settings["num_classes"]

    def listed(values: dict[str, Any]) -> str:
        return " ".join(f"{k}={v:g}" if type(v) is float else f"{k}={v}" for k, v in values.items())

    source = f" ({summary['cache']}, {summary['split']} split)" if summary["cache"] else ""
    report.print_fields(
        {
            "Data": f"{summary['data']}{source}",
            "Size": f"{summary['support']} support rows × {summary['dim']}, "
            f"{summary['classes']} classes, {summary['queries']} queries, "
            + ("with text" if summary["text"] else "no text, so no zero-shot"),
            "Cache": f"{summary['keys']} keys"
            + (", used as given" if summary["keys_as_given"] else "")
            + f": {listed(shaping)}",
            "Settings": listed(settings),
            "Back end": summary["kernels"],
            "Time": ", ".join(
                f"{s} {report.duration(summary['seconds'][s])}" for s in ("load", "fit")
            ),
        }
    )

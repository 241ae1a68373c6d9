"""`pointtfa-fast embed`."""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointtfa_fast import atomic, files, progress
from pointtfa_fast.cli import report
from pointtfa_fast.clouds import datasets, embedding, sampling
from pointtfa_fast.clouds.datasets import Shape
from pointtfa_fast.clouds.encoder import FourierEncoder

BASELINE = "512 random Fourier features (a weight-free baseline, not ULIP)"
MAX_POINTS = 100_000


@dataclass
class Batches:
    """Prepared clouds and their labels. Shapes that cannot be read are named."""

    shapes: list[Shape]
    options: argparse.Namespace
    skipped: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return -(-len(self.shapes) // self.options.batch_size)

    def __iter__(self) -> Iterator[tuple[Any, list[int]]]:
        size = self.options.batch_size
        # Threads pay only where farthest-point sampling, which frees the GIL, takes the time.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            spread = pool.map if self.options.points > 2048 else map
            for first in range(0, len(self.shapes), size):
                shapes = self.shapes[first : first + size]
                found = zip(spread(self._read, shapes), shapes, strict=True)
                if kept := [(cloud, shape.label) for cloud, shape in found if cloud is not None]:
                    yield np.stack([cloud for cloud, _ in kept]), [label for _, label in kept]

    def _read(self, shape: Shape) -> sampling.Points | None:
        o = self.options
        try:
            with files.blaming(shape.name):
                return sampling.prepare(
                    shape.points(4 * o.points, o.seed), o.points, o.height, o.up == "z"
                )
        except ValueError as error:
            if not o.skip_unreadable:
                raise ValueError(f"{error}; --skip-unreadable would go on without it") from None
            print(f"Skipped: {error}", file=sys.stderr)
            self.skipped.append(shape.name)
            return None


def run(options: argparse.Namespace) -> int:
    out: Path = options.out
    if out.suffix != ".npz" or out.resolve() == options.clouds.resolve():
        raise ValueError(f"OUT is {out}; name an .npz file other than the input")
    if not 2 <= options.points <= MAX_POINTS or options.batch_size < 1:
        raise ValueError(f"--points must be from 2 to {MAX_POINTS:,}, and --batch-size at least 1")
    atomic.check_target(out)
    device = report.device(options.device)
    timed = report.Stopwatch(device)
    with timed("all"), progress.shown(sys.stderr.isatty()):
        data = datasets.load(options.clouds, options.subset)
        model, tokenizer = _encoder(options.encoder)
        arrays: dict[str, Any] = {"encoder": np.array(options.encoder or BASELINE)}
        if data.classes:
            arrays["classes"] = np.array(data.classes)
        text, about_text = _text(options, data, model, tokenizer, device)
        if text is not None:
            arrays["text"] = text.cpu().numpy()
        skipped = []
        for side, shapes in (("support", data.support), ("query", data.query)):
            batches = Batches(shapes, options)
            features, labels = embedding.embed_clouds(model, batches, device=device)
            assert labels is not None
            arrays |= {side: features.cpu().numpy(), f"{side}_labels": labels.cpu().numpy()}
            skipped += batches.skipped
        with atomic.replacing(out) as draft, draft.open("wb") as file:
            np.savez(file, **arrays, skipped=np.array(skipped, str))
    report.print_fields(
        {
            "Shapes": f"{len(arrays['support'])} support and {len(arrays['query'])} queries, of "
            f"{options.points} points each" + f"; {len(skipped)} skipped" * bool(skipped),
            "Encoder": options.encoder or BASELINE,
            "Text": about_text,
            "Wrote": f"{out}, {arrays['support'].shape[1]} wide, in "
            + report.duration(timed.seconds["all"]),
        }
    )
    return 0


def _encoder(spec: str | None) -> tuple[Any, Any]:
    """The model, and its tokenizer if it has one."""
    if spec is None:
        return FourierEncoder(), None
    module, _, function = spec.partition(":")
    if not (module and function):
        raise ValueError(f"--encoder is {spec!r}; use module:function")
    sys.path.insert(0, str(Path.cwd()))  # as `python -m` would
    try:
        make = getattr(import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"--encoder {spec} cannot be found: {error}") from None
    made = make()
    model, tokenizer = made if isinstance(made, tuple) else (made, getattr(made, "tokenizer", None))
    if not (callable(model) or hasattr(model, "encode_pc")):
        raise ValueError(
            f"--encoder {spec} returned {type(model).__name__}; it must return the model"
        )
    return model, tokenizer


def _text(
    options: argparse.Namespace,
    data: datasets.Dataset,
    model: Any,
    tokenizer: Any,
    device: torch.device,
) -> tuple[Tensor | None, str]:
    """The text classifier, and a line about it or about why there is none."""
    names = data.classes and [name.replace("_", " ") for name in data.classes]
    if options.labels:
        names = embedding.read_prompts(*_file_and_key(options.labels))
        if (
            len(names) != (wanted := len(data.classes or names))
            or max(s.label for s in data.support) >= wanted
        ):
            raise ValueError(f"--labels gives {len(names)} names, which is not one for each class")
    templates = (
        embedding.read_prompts(*_file_and_key(options.templates))
        if options.templates
        else embedding.TEMPLATES
    )
    if hasattr(model, "encode_text") and tokenizer is not None and names:
        text = embedding.text_classifier(model, tokenizer, names, templates, device=device)
        return text, f"{len(names)} classes × {len(templates)} templates"
    lack = "the data has no class names, so pass --labels"
    if not hasattr(model, "encode_text"):
        lack = "the encoder has no encode_text"
    elif tokenizer is None:
        lack = "the encoder's function must return (model, tokenizer)"
    if options.labels or options.templates:
        raise ValueError(f"text cannot be embedded: {lack}")
    return None, f"none: {lack}"


def _file_and_key(spec: str) -> tuple[str, str | None]:
    file, _, key = spec.rpartition(":")
    return (file, key) if file.lower().endswith(".json") else (spec, None)

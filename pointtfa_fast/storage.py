"""Saved adapters: one safetensors file, with everything but the tensors as JSON in its metadata."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch

from pointtfa_fast import atomic
from pointtfa_fast.settings import Settings
from pointtfa_fast.state import State
from pointtfa_fast.tuning.report import TuneReport

FORMAT = "pointtfa_fast"
VERSION = 1


class Saved(NamedTuple):
    state: State
    settings: dict[str, Any]
    report: TuneReport | None


def write(path: Path, state: State, settings: Settings, report: TuneReport | None) -> None:
    """The file appears whole or not at all."""
    portable = {name: x for name, x in dataclasses.asdict(settings).items() if name != "backend"}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "settings": json.dumps(portable),
        "report": json.dumps(report and dataclasses.asdict(report)),
    }
    tensors = {name: x.cpu().contiguous() for name, x in state._asdict().items() if x is not None}
    with atomic.replacing(path) as draft:
        safetensors.torch.save_file(tensors, draft, metadata)


def read(path: Path) -> Saved:
    """Tensors are mapped, not copied."""
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != FORMAT:
            raise ValueError("it was not written by Adapter.save")
        if metadata["version"] != str(VERSION):
            raise ValueError(
                f"it has format version {metadata['version']}, and this release reads up to "
                f"{VERSION}; upgrade pointtfa_fast"
            )
        state = State(**{name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    if report := json.loads(metadata["report"]):
        report = TuneReport(**report | {name: tuple(report[name]) for name in ("pinned", "notes")})
    return Saved(state, json.loads(metadata["settings"]), report)

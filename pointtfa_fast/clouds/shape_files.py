"""The points of one file: a point list, or a mesh sampled by area."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from pointtfa_fast import extras

SUFFIXES = (".off", ".ply", ".obj", ".txt", ".npy")


def lines_of(path: Path) -> list[str]:
    """Those that are not blank."""
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def read(path: Path, samples: int, seed: int) -> npt.NDArray[Any]:
    """`samples` is how many points to draw from a mesh."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    if suffix == ".txt":
        return _point_list(path)
    if suffix not in SUFFIXES:
        raise ValueError(f"its kind is not one of {', '.join(SUFFIXES)}")
    return _mesh(path, suffix[1:], samples, seed)


def _point_list(path: Path) -> npt.NDArray[np.float64]:
    # A comment needs a space after its mark, since a spreadsheet's #N/A is not one.
    lines = [line for line in lines_of(path) if line.split()[0] != "#"]
    if not lines:
        raise ValueError("it is empty")
    # One separator throughout, so that a decimal comma is an error and not two numbers.
    delimiter = next((mark for mark in ";," if mark in lines[0]), None)
    lines = [stripped for line in lines if (stripped := line.rstrip(delimiter))]
    return np.loadtxt(lines, comments=None, delimiter=delimiter, quotechar='"', ndmin=2)


def _mesh(path: Path, kind: str, samples: int, seed: int) -> npt.NDArray[np.float64]:
    trimesh = extras.need("trimesh", "clouds")
    content = path.read_bytes()
    if kind != "ply":  # which may be binary
        content = content.decode("utf-8-sig", errors="replace").encode()
    if kind == "off":
        _check_off_is_whole(content)
    found = trimesh.load(io.BytesIO(content), file_type=kind, process=False, skip_materials=True)
    if isinstance(found, trimesh.Scene):
        if not found.geometry:
            raise ValueError("it holds no geometry")
        found = found.to_geometry()
    if not len(getattr(found, "faces", ())):
        return np.asarray(found.vertices)
    if not found.area > 0:
        raise ValueError("its faces have no area")
    return np.asarray(trimesh.sample.sample_surface(found, samples, seed=seed % 2**32)[0])


def _check_off_is_whole(content: bytes) -> None:
    """trimesh takes a file that ends among its faces for a smaller mesh."""
    body = re.sub(rb"#.*", b"", content).partition(b"OFF")[2]
    lines = [line for line in body.splitlines() if line.strip()]
    if not lines:
        raise ValueError("it has no OFF header")
    if len(lines) <= (promised := sum(map(int, lines[0].split()[:2]))):
        raise ValueError(f"it is cut short, at {len(lines) - 1} of {promised} vertices and faces")

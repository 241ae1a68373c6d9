"""Data sets of shapes, as they are distributed."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pointtfa_fast import checks, extras
from pointtfa_fast.clouds import shape_files
from pointtfa_fast.clouds.shape_files import lines_of
from pointtfa_fast.files import blaming, class_names

SCANOBJECTNN_CLASSES = tuple(
    "bag bin box cabinet chair desk display door shelf table bed pillow sink sofa toilet".split()
)
# name: folder, end of the file's name
SCANOBJECTNN = {
    "OBJ_ONLY": ("main_split_nobg", "objectdataset.h5"),
    "OBJ_BG": ("main_split", "objectdataset.h5"),
    "PB_T50_RS": ("main_split", "objectdataset_augmentedrot_scale75.h5"),
}
# What lies beside shapes without being one.
COMPANIONS = (".mtl", ".png", ".jpg", ".jpeg", ".db", ".ini", ".md")


class Shape(NamedTuple):
    name: str
    label: int
    source: Path | Any  # a file, or its points

    def points(self, samples: int, seed: int) -> Any:
        return (
            shape_files.read(self.source, samples, seed)
            if isinstance(self.source, Path)
            else self.source
        )


@dataclass(frozen=True)
class Dataset:
    classes: Sequence[str] | None
    support: list[Shape]
    query: list[Shape]


def load(path: Path, subset: str | None = None) -> Dataset:
    """`subset` chooses where the path holds several data sets."""
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    offers = _offers(path)
    names = ", ".join(offers)
    if subset is None and len(offers) > 1:
        raise ValueError(f"{path} holds several data sets; choose with --subset: {names}")
    if subset is not None and subset not in offers:
        raise ValueError(f"{path} has no subset {subset}" + f"; it has {names}" * bool(names))
    found = offers[subset or next(iter(offers))]()
    for side, shapes in (("training", found.support), ("test", found.query)):
        if not shapes:
            raise ValueError(f"{path} has no {side} shapes")
        if found.classes and (last := max(shape.label for shape in shapes)) >= len(found.classes):
            raise ValueError(f"{path} has a label {last} but only {len(found.classes)} class names")
    return found


def _offers(path: Path) -> dict[str, Callable[[], Dataset]]:
    if path.is_file():
        if path.suffix.lower() != ".npz":
            raise ValueError(f"{path} is not an .npz file; for other kinds, name their folder")
        return {"": partial(_arrays, path)}
    offers: dict[str, Callable[[], Dataset]] = {}
    for names in sorted(path.glob("modelnet*_shape_names.txt")):
        name = names.name.removesuffix("_shape_names.txt")
        offers[name] = partial(_resampled, path, name)
    for name, (folder, end) in SCANOBJECTNN.items():
        home = path if path.resolve().name == folder else path / folder
        if (home / f"training_{end}").exists():
            files = [home / f"training_{end}"], [home / f"test_{end}"]
            offers[name] = partial(_hdf5, *files, SCANOBJECTNN_CLASSES)
    if not offers and any(path.glob("*.h5")):
        return _loose_hdf5(path)
    return offers or {"": partial(_class_folders, path)}


def _visible(folder: Path) -> list[Path]:
    return sorted(x for x in folder.iterdir() if not x.name.startswith((".", "__MACOSX")))


def _class_folders(path: Path) -> Dataset:
    folders = [x for x in _visible(path) if x.is_dir()]
    sides: dict[str, list[Shape]] = {"train": [], "test": []}
    for label, folder in enumerate(folders):
        parts = [x for x in _visible(folder) if x.is_dir() and x.name.lower() in sides]
        strays = [x for x in _visible(folder) if x.suffix.lower() in shape_files.SUFFIXES]
        if not parts or strays:
            raise ValueError(f"{folder} must keep its shapes in folders named train and test")
        for part in parts:
            files = (x for x in _visible(part) if x.suffix.lower() not in COMPANIONS)
            sides[part.name.lower()] += [Shape(str(file), label, file) for file in files]
    return Dataset([folder.name for folder in folders], *sides.values())


def _shapes(file: Path, clouds: Any, labels: Any, prefix: str = "") -> list[Shape]:
    ids = checks.labels("its labels", labels, torch.empty(len(clouds), 0), None)[0].tolist()
    return [Shape(f"{file}, {prefix}shape {i}", label, clouds[i]) for i, label in enumerate(ids)]


def _arrays(path: Path) -> Dataset:
    with blaming(path), path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
        sides = {side: (f"{side}_points", f"{side}_labels") for side in ("support", "query")}
        if missing := [name for names in sides.values() for name in names if name not in archive]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        shapes = [
            _shapes(path, archive[x], archive[y], f"{side} ") for side, (x, y) in sides.items()
        ]
        return Dataset(class_names(archive["classes"]) if "classes" in archive else None, *shapes)


def _names_in(path: Path) -> list[str]:
    with blaming(path):
        return lines_of(path)


def _resampled(path: Path, name: str) -> Dataset:
    """ULIP's pickles if they are there, since they are what it was run on; else the text files."""
    classes = _names_in(path / f"{name}_shape_names.txt")

    def side(split: str) -> list[Shape]:
        if (pickled := path / f"{name}_{split}_8192pts_fps.dat").exists():
            with blaming(pickled), pickled.open("rb") as file:
                clouds, labels = _ArraysOnly(file).load()
                return _shapes(pickled, clouds, np.reshape(labels, -1))
        shapes = []
        for shape in _names_in(listing := path / f"{name}_{split}.txt"):
            if (kind := shape.rpartition("_")[0]) not in classes:
                raise ValueError(
                    f"{listing} lists {shape}, which is of no class in its shape names"
                )
            file_path = path / kind / f"{shape}.txt"
            shapes.append(Shape(str(file_path), classes.index(kind), file_path))
        return shapes

    return Dataset(classes, side("train"), side("test"))


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.core.numeric._frombuffer": np.empty(1).__reduce_ex__(5)[0],
            "_codecs.encode": lambda text, _: text.encode("latin-1"),  # bytes, in protocol 2
        }
        if (found := allowed.get(f"{module.replace('._core', '.core')}.{name}")) is None:
            raise ValueError(f"it would run {module}.{name}; only NumPy arrays are allowed")
        return found


def _loose_hdf5(path: Path) -> dict[str, Callable[[], Dataset]]:
    files = [x for x in _visible(path) if x.suffix == ".h5"]
    # ScanObjectNN's variants may share a folder of any name, and must not be mixed.
    if ends := [
        x.name.removeprefix("training_")
        for x in files
        if x.name.startswith("training_objectdataset")
    ]:
        return {
            Path(end).stem: partial(
                _hdf5, [path / f"training_{end}"], [path / f"test_{end}"], SCANOBJECTNN_CLASSES
            )
            for end in ends
        }
    train, test = ([x for x in files if side in x.name.lower()] for side in ("train", "test"))
    if unclear := [x.name for x in files if (x in train) == (x in test)]:
        raise ValueError(f"{path / unclear[0]} must have either train or test in its name")
    names = _names_in(path / "shape_names.txt") if (path / "shape_names.txt").exists() else None
    return {"": partial(_hdf5, train, test, names)}


def _hdf5(train: list[Path], test: list[Path], classes: Sequence[str] | None) -> Dataset:
    h5py = extras.need("h5py", "clouds")

    def read(path: Path) -> list[Shape]:
        with blaming(path), h5py.File(path, "r") as file:
            if missing := [name for name in ("data", "label") if name not in file]:
                raise ValueError(f"it lacks {' and '.join(missing)}")
            return _shapes(path, file["data"][:], file["label"][:])

    support, query = ([shape for path in side for shape in read(path)] for side in (train, test))
    return Dataset(classes, support, query)

"""Very large caches on disk, and the runs on them that need a process of their own.

python -m bench.large FOLDER [eval's options]    # prints seconds and megabytes
"""

import contextlib
import io
import json
import sys
import threading
from pathlib import Path

import numpy as np
import torch

from bench import generated
from bench.measure import kilobytes
from pointtfa_fast import cli

CLASSES = 1156


def write(folder: Path, keys: int, dim: int, queries: int) -> Path:
    """A folder of .npy files with float16 keys in random label order, unless it exists."""
    if not (folder / "query.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        data = generated.embeddings(keys, queries, dim, CLASSES, generated.SHAPES)
        for name in ("support", "support_labels", "query_labels", "query"):
            array = getattr(data, name)
            np.save(folder / f"{name}.npy", array.half() if array.ndim == 2 else array)
    return folder


def evaluate(*arguments: object) -> tuple[float, float]:
    """The seconds of `eval`'s PointTFA row, and the command's peak anonymous memory in MB, beyond
    what torch takes to do any work at all."""
    import pointtfa_fast.cli.evaluate  # noqa: F401

    torch.randn(512, 512).matmul(torch.randn(512, 512)).exp()
    before = peak = kilobytes("RssAnon")
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.005):
            peak = max(peak, kilobytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = cli.main(["eval", *map(str, arguments), "--shots", "all", "--json"])
    done.set()
    assert status == 0
    return json.loads(out.getvalue())["seconds"]["pointtfa"], (peak - before) * 1024 / 1e6


if __name__ == "__main__":
    print(*evaluate(*sys.argv[1:]))

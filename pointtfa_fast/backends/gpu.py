"""The `triton` back end: Triton kernels for queries, and the CUDA extension for K-means."""

import os
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from pointtfa_fast.backends import gpu_kmeans
from pointtfa_fast.backends.base import GPU_BOUND, Backend, Cache, Clustering, Packed
from pointtfa_fast.triton_kernels.configs import Chip, Tuning

OLDEST_TRITON = (3, 6)
OLDEST_ARCHITECTURE = 80
INTERPRETED = Chip(architecture=90, shared_memory=232_448, processors=4)
"""What the interpreter stands in for. Few processors keep its grids small."""


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return INTERPRETED
    found = torch.cuda.get_device_properties(device)
    return Chip(
        10 * found.major + found.minor,
        found.shared_memory_per_block_optin,  # type: ignore[attr-defined, unused-ignore]
        found.multi_processor_count,
    )


@cache
def _mend_interpreter() -> None:
    """Triton 3.6's interpreter turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    interpreter: Any = import_module("triton.runtime.interpreter")
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = with_index


@cache
def tuning_for(device: torch.device) -> Tuning | str:
    """The device's launch configurations, or why the kernels cannot run on it."""
    try:
        version = import_module("triton").__version__
    except ImportError as error:
        return f"Triton did not load ({error}); install it with pip"
    release = tuple(map(int, version.split(".")[:2]))
    if release == (3, 6) and interpreting():
        _mend_interpreter()
    if release < OLDEST_TRITON:
        return f"Triton {version} is older than 3.6; upgrade torch to 2.10 or later"
    if device.type == "cuda" and torch.version.hip:
        return "the Triton kernels are for NVIDIA GPUs, and this torch is a ROCm build"
    chip = chip_of(device)
    if chip.architecture < OLDEST_ARCHITECTURE:
        return f"{device} is sm_{chip.architecture}, and the Triton kernels need sm_80 or newer"
    if device.type == "cuda" and not interpreting():
        try:
            import_module("triton.runtime").driver.active.get_current_target()
        except Exception as error:  # Triton builds its launcher here, with a C compiler
            return f"Triton cannot start ({error}); it needs a C compiler and Python's headers"
    return Tuning.for_chip(chip) or f"{device} has too little shared memory for the Triton kernels"


class TritonBackend(Backend):
    name = "triton"
    high_bound = GPU_BOUND

    def refusal(self, device: torch.device) -> str | None:
        if device.type != "cuda" and not (device.type == "cpu" and interpreting()):
            return f"the data is on {device}, not a CUDA device"
        found = tuning_for(device)
        return found if isinstance(found, str) else None

    def expected_on(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def describe(self) -> str:
        return "triton (interpreted)" if interpreting() else "triton"

    def pack(self, cache: Cache, queries: int | None = None) -> Packed:
        from pointtfa_fast.backends.gpu_packed import TritonPacked  # this imports Triton

        tuning = tuning_for(cache.keys.device)
        assert isinstance(tuning, Tuning), tuning
        return TritonPacked(cache, tuning, queries)

    def kmeans(self, job: Clustering) -> Tensor:
        return gpu_kmeans.cluster(job)

"""The Triton kernels with no GPU: the parity suite in the interpreter, and real compilation."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from pointtfa_fast import backends
from pointtfa_fast.backends import gpu
from pointtfa_fast.triton_kernels import configs
from pointtfa_fast.triton_kernels.configs import Chip, Tuning
from tests.support import run_python

pytestmark = pytest.mark.skipif(
    not find_spec("triton") or gpu.interpreting(),
    reason="needs Triton, and starts its own processes",
)
ARCHITECTURES = (80, 89, 90)


def side_by_side(function, items):
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(items, pool.map(function, items), strict=True))


def test_the_parity_suite_in_the_interpreter():
    def run(form):
        environment = {
            **os.environ,
            "TRITON_INTERPRET": "1",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        chosen = ["-k", f"triton-cpu-{form}", "--ignore=tests/test_kmeans.py"]
        return run_python(
            "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen, env=environment, timeout=1500
        )

    for done in side_by_side(run, ["one-pass", "two-pass"]).values():
        assert done.returncode == 0, done.stdout[-6000:]
        assert " passed" in done.stdout


@pytest.fixture(scope="module")
def compiled():
    def run(architecture):
        done = run_python("-m", "tests.compile_kernels", architecture, timeout=900)
        assert done.returncode == 0, done.stderr[-6000:]
        return [json.loads(line) for line in done.stdout.splitlines()]

    return side_by_side(run, ARCHITECTURES)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_configuration_compiles_and_fits(compiled, architecture):
    from tests.compile_kernels import CHIPS

    chip, kernels = CHIPS[architecture], compiled[architecture]
    for slot, listed in configs.shipped_table()[configs.family(chip)]["tiles"].items():
        for config in configs.candidates(chip, slot, listed):
            assert any(k["slot"] == slot and k.items() >= config.items() for k in kernels), slot
    for kernel in kernels:
        assert kernel["shared"] <= min(chip.shared_memory, kernel["estimate"] or 2**30), kernel
        assert kernel["spilled"] == 0, kernel
        if kernel["estimate"]:
            large = architecture == 90 and kernel["BLOCK_Q"] >= 64
            assert ("HGMMA" if large else "HMMA") in kernel["products"], kernel


def test_every_candidate_fits_some_chip_of_its_family():
    for name, chip in {"sm80": Chip(80, 166_912, 1), "sm90": Chip(90, 232_448, 1)}.items():
        for slot, listed in configs.shipped_table()[name]["tiles"].items():
            assert len(configs.candidates(chip, slot, listed)) == len(listed) > 0


def test_less_shared_memory_takes_smaller_tiles():
    roomy, tight = (Tuning.for_chip(Chip(90, size, 100)) for size in (232_448, 101_376))
    assert roomy.configs != tight.configs
    assert Tuning.for_chip(Chip(80, 16_384, 100)) is None


def test_an_old_gpu_gets_torch_and_is_told_why(monkeypatch, request):
    turing = SimpleNamespace(
        major=7, minor=5, shared_memory_per_block_optin=65_536, multi_processor_count=40
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: turing)
    monkeypatch.setattr(backends, "_warned", set())
    gpu.tuning_for.cache_clear()
    request.addfinalizer(gpu.tuning_for.cache_clear)
    with pytest.warns(RuntimeWarning, match="cuda:0 is sm_75, and the Triton kernels need sm_80"):
        assert backends.choose("auto", torch.device("cuda:0")).name == "torch"


def test_triton_refuses_cpu_tensors():
    with pytest.raises(ValueError, match="'triton' cannot run: the data is on cpu"):
        backends.choose("triton", torch.device("cpu"))

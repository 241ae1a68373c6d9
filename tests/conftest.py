import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from pointtfa_fast import Adapter
from pointtfa_fast.backends import BACKENDS, cpu

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@dataclass(frozen=True)
class Target:
    """A back end on a device. Tests make their data on the CPU, and `put` moves it."""

    backend: str
    device: str = "cpu"
    isa: str = ""

    def __str__(self):
        return "-".join(filter(None, [self.backend, self.isa or self.device]))

    def put(self, tensor):
        return tensor.to(self.device)

    def adapter(self, text=None, **settings):
        return Adapter(text, backend=self.backend, **settings)

    def fit(self, data, **settings):
        adapter = self.adapter(data.text, **{"shots": None, **settings})
        return adapter.fit(self.put(data.support), data.support_labels)

    def bound(self, precision="high"):
        return 1e-4 if precision == "highest" else 1e-3


TARGETS = [*(Target("cpu", isa=isa) for isa in cpu.ISAS), Target("torch")]
if torch.cuda.is_available():
    TARGETS.append(Target("torch", "cuda"))


@pytest.fixture(params=TARGETS, ids=str)
def target(request, monkeypatch):
    """Every back end and instruction set that this machine can run."""
    own = request.param
    monkeypatch.setenv(cpu.ISA_VARIABLE, own.isa)
    if reason := BACKENDS[own.backend].refusal(torch.device(own.device)):
        if "did not load" in reason and os.environ.get("POINTTFA_FAST_REQUIRE_NATIVE"):
            pytest.fail(reason)
        pytest.skip(reason)
    return own


@pytest.fixture
def native_target(target):
    if target.backend == "torch":
        pytest.skip("only our own kernels promise this")
    return target


@pytest.fixture
def threads():
    """Sets torch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("POINTTFA_FAST_DATA")):
        pytest.skip("POINTTFA_FAST_DATA does not name a folder of real embeddings")
    return Path(folder)

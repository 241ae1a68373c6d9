"""Times Adapter beside its GPU peers, with the sweep's table if there is one."""

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from bench import peers
from bench.gpu.common import Setup, worst_row
from bench.measure import OURS, gpu_megabytes
from bench.workloads import Problem
from pointtfa_fast import ops
from pointtfa_fast.triton_kernels import configs

MATRIX_ELEMENTS = 2**30
"""A peer takes its queries in chunks whose queries × keys matrix is no larger."""

# name: peer, dtype, torch's float32 matmul precision
PEERS = {
    "eager float32": (peers.eager, torch.float32, "highest"),
    "eager TF32": (peers.eager, torch.float32, "high"),
    "SDPA float16": (peers.sdpa, torch.float16, "highest"),
    "compile float16": (peers.compiled, torch.float16, "highest"),
}


def contender(name: str, p: Problem) -> Callable[[], torch.Tensor]:
    if name == OURS:
        adapter = p.adapter(backend="triton")
        return lambda: adapter(p.query)
    peer, dtype, _ = PEERS[name]
    text = None if p.text is None else p.text.to(dtype)
    function = peer(replace(p, keys=p.keys.to(dtype), text=text), "logits")
    chunks = p.query.to(dtype).chunk(-(-len(p.query) * len(p.keys) // MATRIX_ELEMENTS))
    if len(chunks) == 1:
        return lambda: function(chunks[0])
    return lambda: torch.cat([function(chunk) for chunk in chunks])


def problems(setup: Setup) -> Iterator[tuple[str, Problem]]:
    name, modelnet = setup.modelnet()
    yield name, setup.problem(modelnet)
    yield f"{name}, 16 shots", setup.problem(modelnet, shots=16)
    yield f"{name}, one query", setup.problem(modelnet, queries=1)
    for keys, dim in ((46_000, 1280), (1_000_000, 512)):
        yield f"{keys:,} × {dim}", setup.problem(setup.generate(keys, 10_000, dim, 1156))


def compare(setup: Setup, title: str, p: Problem) -> bool:
    """Prints each contender as it finishes. Returns whether ours ran and was right."""
    ours, right = None, False
    for name in (OURS, *PEERS):
        if setup.tiny and name.startswith("compile"):
            continue
        try:
            torch.set_float32_matmul_precision(PEERS[name][2] if name in PEERS else "highest")
            function = contender(name, p)
            seconds, logits = setup.seconds(function), function()
            scratch = 0 if setup.tiny else gpu_megabytes(function) - logits.nbytes / 2**20
            error = worst_row(p, logits)
        except Exception as failure:
            print(f"{title:<26}{name:<18}FAILED: {type(failure).__name__}: {failure}")
            continue
        finally:
            torch.set_float32_matmul_precision("highest")
        if name == OURS:
            ours, right = seconds, error <= 5e-3 and scratch < 256
        ratio = f"{seconds / ours:.2f}×" if ours else ""
        print(
            f"{title:<26}{name:<18}{seconds * 1e6:>12.0f}{ratio:>10}{error:>10.1e}{scratch:>12.0f}"
        )
    return right


def compare_kmeans(setup: Setup) -> None:
    name, data = setup.modelnet()
    features, labels = data.support.float().to(setup.device), data.support_labels.to(setup.device)
    times = {}
    for title, backend in ((OURS, "triton"), ("padded torch", "torch")):
        times[title] = setup.seconds(
            lambda b=backend: ops.class_kmeans(features, labels, backend=b)
        )
        inertia = peers.inertia(
            features, labels, *ops.class_kmeans(features, labels, backend=backend)
        )
        ratio = f"{times[title] / times[OURS]:.2f}×"
        print(
            f"{name + ', K-means':<26}{title:<18}{times[title] * 1e6:>12.0f}{ratio:>10}"
            f"  inertia {inertia:.1f}"
        )


def main(setup: Setup) -> int:
    if (swept := setup.out / "configs.json").exists():
        configs.shipped_table().update(json.loads(swept.read_text("utf-8")))
    print(setup.describe())
    print(
        f"{'Case':<26}{'Contender':<18}{'µs':>12}{'Over ours':>10}{'Error':>10}{'Scratch MB':>12}"
    )
    outcomes = []
    for title, problem in problems(setup):
        outcomes.append(compare(setup, title, problem))
        if len(outcomes) == 1:
            compare_kmeans(setup)
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    raise SystemExit(main(Setup.from_arguments()))

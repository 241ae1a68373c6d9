"""`pointtfa-fast doctor`."""

import argparse
import platform

import torch

from pointtfa_fast import backends, ops, reference
from pointtfa_fast.adapter import Adapter
from pointtfa_fast.backends import gpu_kmeans
from pointtfa_fast.backends.base import Backend


def run(options: argparse.Namespace) -> int:
    """Fails only if a back end runs and is wrong. One that is missing is explained."""
    print(f"Python {platform.python_version()}, torch {torch.__version__}, {platform.platform()}")
    devices = [
        torch.device("cpu"),
        *(torch.device("cuda", i) for i in range(torch.cuda.device_count())),
    ]
    devices += [torch.device("mps")] * torch.backends.mps.is_available()
    healthy = True
    for device in devices:
        print(
            f"\n{device}"
            + (f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "")
        )
        default = True
        for backend in backends.BACKENDS.values():
            if reason := backend.refusal(device):
                print(f"  {backend.name:<8}unavailable: {reason}")
                continue
            passed, finding = _examine(backend, device)
            chosen = default and backend.expected_on(device)
            verdict = "FAILED" if not passed else "ok, the default" if chosen else "ok"
            print(f"  {backend.name:<8}{verdict}: {finding}")
            healthy, default = healthy and passed, default and not chosen
    if not torch.cuda.is_available():
        cause = (
            "it finds no GPU or driver" if torch.version.cuda else "this is a build without CUDA"
        )
        print(f"\ntorch has no CUDA device: {cause}.")
    device = torch.device("cuda") if torch.cuda.is_available() else devices[0]
    reason = gpu_kmeans.refusal(device)
    print(f"CUDA K-means extension: {f'not in use: {reason}' if reason else 'in use'}.")
    return 0 if healthy else 1


def _examine(backend: Backend, device: torch.device) -> tuple[bool, str]:
    """Compares logits and centroids with the reference's, on twelve blobs in four classes."""
    generator = torch.Generator().manual_seed(0)
    blobs = torch.arange(260) % 12
    means, noise = (torch.randn(count, 128, generator=generator) for count in (12, 260))
    rows = reference.unit(means[blobs] + 0.1 * noise).double()
    query, support, labels, text = rows[:20], rows[20:], blobs[20:] % 4, means[:4].double()
    try:
        own_query, own_support = query.float().to(device), support.float().to(device)
        adapter = Adapter(text, shots=None, backend=backend.name).fit(own_support, labels)
        logits, bound = adapter(own_query).cpu(), adapter.error_bound
        centroids = ops.class_kmeans(own_support, labels, 3, backend=backend.name)[0].cpu()
    except Exception as error:
        return False, f"{type(error).__name__}: {' '.join(str(error).split())}"
    worst = float(
        reference.row_errors(logits, *reference.terms(query, support, labels, text)).max()
    )
    exact = reference.class_kmeans(support, labels, 3)[0]
    miss = float(torch.cdist(exact, centroids.double()).amin(dim=1).max())
    finding = f"logits within {worst:.0e} of the reference, centroids within {miss:.0e}"
    return worst <= bound and miss <= 1e-4, f"{backend.describe()}; {finding}"

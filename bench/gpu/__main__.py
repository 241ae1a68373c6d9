"""Builds, tests, sanitises, tunes and times the GPU back end, in under 8 minutes and offline.

Each stage is a process with a time limit and a file of its own, so none can lose another's results.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]


class Stage(NamedTuple):
    name: str
    seconds: float
    command: list[str]


def plan(out: Path, tiny: bool) -> list[list[Stage]]:
    """Rounds of stages that run side by side. Those that time anything run alone."""
    python = sys.executable
    options = ["--out", str(out), *["--tiny"] * tiny]
    build = [python, "setup.py", "build_ext", "--help" if tiny else "--inplace"]
    tests = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "-k"]
    if tiny:
        tests += ["triton-cpu-one-pass and test_a_zero_sum", "tests/test_accuracy.py"]
    else:
        workers = ["-n", str(min(os.cpu_count() or 1, 12))] if find_spec("xdist") else []
        tests += ["triton-cuda or torch-cuda or test_doctor", *workers]

    def sanitize(tool: str) -> Stage:
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        # torch's and cuBLAS's kernels are not ours to check, and some raise false alarms.
        for name in ("at6native", "gemm", "nvjet", "cublas", "indexing_backward"):
            sanitizer += ["--kernel-name-exclude", f"kns={name}"]
        return Stage(
            tool, 150, [*([] if tiny else sanitizer), python, "-m", "bench.gpu.exercise", *options]
        )

    return [
        [Stage("build", 80, build)],
        [Stage("tests", 150, tests), sanitize("memcheck"), sanitize("racecheck")],
        [Stage("sweep", 100, [python, "-m", "bench.gpu.sweep", *options])],
        [Stage("peers", 140, [python, "-m", "bench.gpu.compare", *options])],
    ]


def run(stage: Stage, out: Path, environment: dict[str, str]) -> tuple[bool, str]:
    """Whether the stage passed, and a line about it."""
    start = time.monotonic()
    with (out / f"{stage.name}.txt").open("w", encoding="utf-8") as log:
        try:
            process = subprocess.Popen(
                stage.command,
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            verdict = f"could not start ({error})"
        else:
            try:
                status = process.wait(stage.seconds)
                verdict = f"failed with status {status}" if status else "passed"
            except subprocess.TimeoutExpired:
                verdict = "ran out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return verdict == "passed", f"{stage.name}: {verdict}, {time.monotonic() - start:.0f} s"


def run_all(rounds: list[list[Stage]], out: Path, environment: dict[str, str]) -> bool:
    out.mkdir(parents=True, exist_ok=True)
    (out / "configs.json").unlink(missing_ok=True)  # an earlier run's table must not pass for ours
    passed = True
    with (out / "summary.txt").open("w", encoding="utf-8") as summary, ThreadPoolExecutor() as pool:
        for stages in rounds:
            for good, line in pool.map(lambda stage: run(stage, out, environment), stages):
                passed &= good
                for stream in (summary, sys.stdout):
                    print(line, file=stream, flush=True)
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument(
        "--data", type=Path, help="a folder with modelnet40.npz and other real sets"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="rehearse in the interpreter, with no GPU"
    )
    options = parser.parse_args()
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "POINTTFA_FAST_REQUIRE_NATIVE": "1"}
    environment["OMP_NUM_THREADS"] = "4"  # the test workers share the cores
    if options.data:
        environment["POINTTFA_FAST_DATA"] = str(options.data.resolve())
    if options.tiny:
        environment["TRITON_INTERPRET"] = "1"
    out = options.out.resolve()
    return 0 if run_all(plan(out, options.tiny), out, environment) else 1


if __name__ == "__main__":
    raise SystemExit(main())

"""Times each candidate tile and both forms of attention, and writes the table, fastest first."""

import copy
import json
import math
import statistics
from dataclasses import replace

from bench.gpu.common import Setup, caller, worst_row
from bench.workloads import Problem
from pointtfa_fast.backends import gpu
from pointtfa_fast.triton_kernels import configs
from pointtfa_fast.triton_kernels.configs import Tuning


def trial(setup: Setup, problems: list[Problem], tuning: Tuning, precision: str) -> float:
    """The geometric mean of the times, or infinity for a candidate that fails or is wrong."""
    try:
        calls = [caller(problem, tuning, precision) for problem in problems]
        if not (error := worst_row(problems[0], calls[0]())) <= 5e-3:
            raise ArithmeticError(f"the worst row is off by {error:.1e}")
        return statistics.geometric_mean(map(setup.seconds, calls))
    except Exception as error:
        print(f"FAILED: {type(error).__name__}: {error}")
        return math.inf


def main(setup: Setup) -> int:
    print(setup.describe())
    chip, table = gpu.chip_of(setup.device), copy.deepcopy(configs.shipped_table())
    own, failures = table[configs.family(chip)], 0

    def save() -> None:
        (setup.out / "configs.json").write_text(json.dumps(table, indent=2) + "\n", "utf-8")

    _, modelnet = setup.modelnet()
    usual, large = setup.problem(modelnet), setup.problem(setup.generate(200_000, 2048, 512, 1156))
    # Few queries need a large cache, or launches would hide the differences.
    batches = {"many": [usual, large], "few": [replace(large, query=large.query[:8])]}
    slots = sorted(own["tiles"], key=lambda slot: ("many" not in slot, "half" not in slot))
    for slot in slots[:2] if setup.tiny else slots:
        kernel, kind, batch = slot.split("/")
        times = {}
        for text in own["tiles"][slot] if len(own["tiles"][slot]) > 1 else []:
            if configs.candidates(chip, slot, [text]):
                base = Tuning.for_chip(chip, table)
                tiles = {**base.configs, slot: configs.parse(text)}
                tuning = replace(base, configs=tiles, one_pass_work=2**62 * (kernel == "attend"))
                times[text] = trial(
                    setup, batches[batch], tuning, "high" if kind == "half" else "highest"
                )
                print(f"{slot:<28}{text:<36}{times[text] * 1e6:>12.0f} µs")
        failures += math.inf in times.values()
        own["tiles"][slot].sort(key=lambda text, times=times: times.get(text, math.inf))
        save()

    # The threshold that loses least, in ratios, over small caches and batches.
    outcomes, tuning = [], Tuning.for_chip(chip, table)
    for cache in (setup.problem(modelnet, shots=16), usual):
        for queries in (1,) if setup.tiny else (1, 16, 64, 256, 1024, 2468):
            problem = replace(cache, query=cache.query[:queries])
            one, two = (
                trial(setup, [problem], replace(tuning, one_pass_work=w), "high")
                for w in (2**62, 0)
            )
            print(
                f"{len(cache.keys)} keys, {queries} queries: "
                f"one pass {one * 1e6:.0f} µs, two {two * 1e6:.0f} µs"
            )
            failures += math.inf in (one, two)
            outcomes.append((problem.keys.numel() * queries, one, two))
    own["one_pass_work"] = min(
        [0, *(work for work, _, _ in outcomes)],
        key=lambda limit: sum(
            math.log(one if work <= limit else two) for work, one, two in outcomes
        ),
    )
    save()
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main(Setup.from_arguments()))

"""Launch configurations: tiles for each kernel, by architecture, kind of product and batch size.

configs.json lists candidates in order of preference, and the GPU check writes it anew, fastest
first. A device takes the first candidate that fits its shared memory.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FEW_QUERIES = 32
"""Up to here, a batch takes the narrowest tiles."""
TILE_KEYS = 128
"""The keys that share a peak between attention's two passes."""

Config = Mapping[str, int]
"""A kernel's BLOCK sizes, num_warps and num_stages."""


class Chip(NamedTuple):
    architecture: int  # 90 for sm_90
    shared_memory: int  # the bytes that one program may use
    processors: int


@cache
def shipped_table() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("configs.json").read_text("utf-8"))


def family(chip: Chip) -> str:
    """Hopper's tensor cores want tiles of their own. Other chips take Ampere's."""
    return "sm90" if chip.architecture == 90 else "sm80"


def slot(kernel: str, exact: bool, queries: int) -> str:
    return f"{kernel}/{'exact' if exact else 'half'}/{'few' if queries <= FEW_QUERIES else 'many'}"


def shared_memory(name: str, config: Config) -> int:
    """An upper estimate of the bytes that a slot's candidate needs. The tests compile to check."""
    kernel, kind, _ = name.split("/")
    depth = config.get("BLOCK_K") or config["BLOCK_D"]
    across = config["BLOCK_V"] if kernel == "weighted_sum" else config.get("BLOCK_S", TILE_KEYS)
    stage = (config["BLOCK_Q"] + across) * depth
    if kind == "half":
        return 2 * stage * config["num_stages"] + (10240 if kernel == "label_logits" else 2048)
    # Exact products also hold each operand's two TF32 halves.
    values = across * config["BLOCK_V"] if kernel == "attend" else 0
    return 4 * (stage * (config["num_stages"] + 1) + values)


@dataclass(frozen=True)
class Tuning:
    """What one device uses."""

    configs: Mapping[str, Config]
    one_pass_work: int  # Q × S × D, up to which attention takes one pass
    processors: int

    @classmethod
    def for_chip(cls, chip: Chip, table: Mapping[str, Any] | None = None) -> "Tuning | None":
        """None if some kernel has no candidate that fits."""
        own = (table or shipped_table())[family(chip)]
        fitting = {name: candidates(chip, name, own["tiles"][name]) for name in own["tiles"]}
        if not all(fitting.values()):
            return None
        configs = {name: found[0] for name, found in fitting.items()}
        return cls(configs, own["one_pass_work"], chip.processors)

    def __call__(self, kernel: str, exact: bool, queries: int) -> Config:
        return self.configs[slot(kernel, exact, queries)]


def candidates(chip: Chip, name: str, listed: list[str]) -> list[Config]:
    """Those of a slot's candidates that fit. Each is written like "Q128 D64 warps8 stages3"."""
    configs = [parse(text) for text in listed]
    return [config for config in configs if shared_memory(name, config) <= chip.shared_memory]


def parse(text: str) -> Config:
    config = {}
    for word in text.split():
        key = word.rstrip("0123456789")
        config[f"BLOCK_{key}" if key.isupper() else f"num_{key}"] = int(word.removeprefix(key))
    return config

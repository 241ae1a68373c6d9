"""The keys of the authors' configuration files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pointtfa_fast import search
from pointtfa_fast.settings import check

SETTINGS = {"n_clusters": "shots", "init_alpha": "alpha", "init_beta": "beta"}
SEARCH_DEFAULTS = {"search_scale": (15, 30), "search_step": (200, 20)}
KEYS = (*SETTINGS, "search_hp", *SEARCH_DEFAULTS)


def required(cfg: Mapping[str, Any], key: str) -> Any:
    """The checked value of a key."""
    if key not in cfg:
        raise ValueError(f"the configuration lacks {key}")
    value = cfg[key]
    if key in SEARCH_DEFAULTS and not (isinstance(value, list | tuple) and len(value) == 2):
        raise ValueError(f"{key} is {value!r}; use two numbers, [beta, alpha]")
    if key in SEARCH_DEFAULTS:
        return [check("beta" if key == "search_scale" else "k", part, key) for part in value]
    return check({**SETTINGS, "n_clusters": "k", "search_hp": "refactor"}[key], value, key)


def search_axes(cfg: Mapping[str, Any]) -> tuple[list[float], list[float]]:
    """The betas and the alphas."""
    scales, counts = (required({**SEARCH_DEFAULTS, **cfg}, key) for key in SEARCH_DEFAULTS)
    search.check_size(*counts)
    return search.steps(scales[0], counts[0]), search.steps(scales[1], counts[1])


def read(path: Path) -> dict[str, Any]:
    """Those of KEYS that a YAML file sets, checked."""
    import yaml

    try:
        content = yaml.safe_load(path.read_bytes())
        if not isinstance(content, dict) or not any(key in content for key in KEYS):
            raise ValueError(f"it sets none of {', '.join(KEYS)}")
        return {key: required(content, key) for key in KEYS if key in content}
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None

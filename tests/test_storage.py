import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

from pointtfa_fast import Adapter
from tests.support import ROOT, randn, small

DATA = small(300, 12, 64, 6)
NAMES = ("chair", "=1+1", "$x$", "café", "007", 'a "b",\nc')
FIXTURES = ROOT / "tests" / "formats"


@pytest.mark.parametrize(
    "settings",
    [
        {"shots": 4, "beta": 3.3, "balance": True},
        {"values": "ridge", "discriminant": 0.2},
        pytest.param({"memory_limit": "100kB"}, marks=pytest.mark.large),
        {"dense": True},
    ],
    ids=str,
)
def test_a_round_trip_keeps_every_bit(target, tmp_path, settings):
    settings = dict(settings)
    data = small(300, 12, 64, 6, support_labels=randn(300, 6)) if settings.pop("dense", 0) else DATA
    adapter, query = (
        target.fit(data, class_names=np.array(NAMES), **settings),
        target.put(data.query),
    )
    adapter.save(tmp_path / "a")
    loaded = Adapter.load(str(tmp_path / "a"), backend="torch").to(target.device)
    loaded.backend = target.backend
    assert loaded.settings == adapter.settings
    assert loaded.class_names == NAMES
    assert torch.equal(loaded(query), adapter(query))


def test_the_file(tmp_path):
    path = tmp_path / "a.safetensors"
    adapter = Adapter(DATA.text, backend="torch").tune(DATA.support, DATA.support_labels, beta=3)
    adapter.save(path)
    (tmp_path / "plain").touch()
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    with safetensors.safe_open(path, "np") as file:
        assert file.metadata()["version"] == "1"
        assert "backend" not in file.metadata()["settings"]
    loaded = Adapter.load(path)
    assert (loaded.report, loaded.backend) == (adapter.report, "auto")
    if sys.platform == "linux":
        ranges = [
            line.split()[0].split("-")
            for line in Path("/proc/self/maps").read_text().splitlines()
            if str(path) in line
        ]
        assert any(int(low, 16) <= loaded.keys.data_ptr() < int(high, 16) for low, high in ranges)
    before = loaded(DATA.query)
    loaded.save(path)  # over the file that it has mapped
    assert torch.equal(loaded(DATA.query), before)
    assert torch.equal(Adapter.load(path)(DATA.query), before)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    adapter = Adapter().fit(DATA.support, DATA.support_labels)
    adapter.save(tmp_path / "a")
    before = (tmp_path / "a").read_bytes()

    def half_written(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.torch, "save_file", half_written)
    with pytest.raises(KeyboardInterrupt):
        adapter.save(tmp_path / "a")
    with pytest.raises(ValueError, match="no cache yet"):
        Adapter().save(tmp_path / "a")
    with pytest.raises(ValueError, match="a folder that exists"):
        adapter.save(tmp_path / "no" / "a")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", before)]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("truncated", "truncated or damaged"),
        ("pickle", "truncated or damaged"),
        ("newer", "format version 2.*upgrade"),
        ("foreign", "not written by Adapter.save"),
        ("no sizes", "class_sizes"),
        ("NaN", "keys row 0 holds NaN"),
        ("absent", "No such file"),
    ],
)
def test_bad_files(tmp_path, fault, message):
    path = tmp_path / "a"
    adapter = Adapter().fit(DATA.support, DATA.support_labels)
    adapter.save(path)
    with safetensors.safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), dict(adapter.state_dict())
    if fault == "truncated":
        os.truncate(path, path.stat().st_size - 9)
    elif fault == "pickle":
        torch.save(adapter, path)
    elif fault == "absent":
        path.unlink()
    else:
        metadata = {"newer": {**metadata, "version": "2"}, "foreign": None}.get(fault, metadata)
        tensors = {
            "no sizes": {"keys": adapter.keys},
            "NaN": {**tensors, "keys": adapter.keys * torch.nan},
        }.get(fault, tensors)
        safetensors.torch.save_file(tensors, path, metadata)
    with pytest.raises(ValueError, match=f"cannot read {path}: .*{message}"):
        Adapter.load(path)


@pytest.mark.parametrize("name", ["1-solved", "1-streamed"])
def test_every_format_still_opens(name):
    """These files were written once, with the logits beside them. Never write them again."""
    adapter = Adapter.load(FIXTURES / f"{name}.safetensors")
    expected = safetensors.torch.load_file(FIXTURES / f"{name}.logits.safetensors")
    assert adapter.class_names == ("chair", "=1+1", "café")
    assert adapter.beta == 3
    assert (adapter.report is None) == (name == "1-streamed")
    scale = expected["logits"].abs().max().item()
    torch.testing.assert_close(
        adapter(expected["queries"]), expected["logits"], rtol=0, atol=1e-3 * scale
    )

"""What only the triton back end promises, or needs."""

from dataclasses import replace

import pytest
import torch

from pointtfa_fast import Adapter
from tests.support import assert_within, exact_terms, hard, small

DATA = small(700, 200, 128, 20)


@pytest.fixture
def triton_target(target):
    if target.backend != "triton":
        pytest.skip("for the triton back end")
    return target


@pytest.fixture
def gpu_target(triton_target):
    if triton_target.device != "cuda":
        pytest.skip("needs a GPU")
    return triton_target


def test_several_tiles_and_blocks_of_queries(triton_target, monkeypatch):
    from pointtfa_fast.backends import gpu_packed

    monkeypatch.setattr(gpu_packed, "ROW_ELEMENTS", 256 * 32)
    data = small(150, 259, 32, 20)
    logits = triton_target.fit(data)(triton_target.put(data.query))
    assert_within(logits, exact_terms(data), triton_target.bound())


@pytest.mark.parametrize("kind", ["between", "duplicates"])
def test_split_attention_in_float16(triton_target, kind):
    """Here float16 scores alone would break the contract."""
    data = hard(kind, 200, 40, 512, 20)
    adapter = triton_target.fit(data)
    assert adapter._engine.packed.halves.serve_refactor(adapter.settings.formula)
    assert_within(adapter(triton_target.put(data.query)), exact_terms(data), triton_target.bound())


def test_one_class_holds_most_keys(triton_target):
    data = small(3000, 6, 64, 40)
    data = replace(
        data, support_labels=torch.where(torch.arange(3000) < 60, data.support_labels, 21)
    )
    logits = triton_target.fit(data, balance=True)(triton_target.put(data.query))
    assert_within(logits, exact_terms(data, balance=True), triton_target.bound())


def test_auto_takes_triton(gpu_target):
    adapter = Adapter(DATA.text).fit(DATA.support, DATA.support_labels).to("cuda")
    assert adapter.active_backend == "triton"
    with pytest.raises(ValueError, match="queries is on cpu"):
        adapter(DATA.query)


def test_a_call_does_not_wait_for_the_gpu(gpu_target, request):
    adapter, query = gpu_target.fit(DATA, balance=True), DATA.query.cuda()
    first = adapter(query)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    again = adapter(query)
    torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, again)


def test_a_call_can_be_captured_in_a_graph(gpu_target):
    adapter, query = gpu_target.fit(DATA), DATA.query.cuda()
    adapter(query)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = adapter(query)
    query.copy_(query.flip(0))
    graph.replay()
    assert torch.equal(logits, adapter(query))


def test_on_another_stream(gpu_target):
    expected = gpu_target.fit(DATA, shots=4)(DATA.query.cuda()).cpu()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(gpu_target.fit(DATA, shots=4)(DATA.query.cuda()).cpu(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_on_a_device_that_is_not_current(gpu_target):
    other = replace(gpu_target, device="cuda:1")
    logits = other.fit(DATA, shots=4)(other.put(DATA.query))
    assert (logits.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(logits.cpu(), gpu_target.fit(DATA, shots=4)(DATA.query.cuda()).cpu())

import pytest
import torch

from pointtfa_fast import ops, reference
from pointtfa_fast.backends import gpu
from tests.support import assert_within, randn, small

# Few queries run on the keys as they are, and many on a packed copy.
SOME, MANY = (3, 7) if gpu.interpreting() else (30, 130)
sizes = pytest.mark.parametrize("queries", [0, 1, SOME, MANY])
lengths = pytest.mark.parametrize("longest", [1, 3])


def problem(queries, longest):
    data = small(500, queries or 1, 100, 9)
    scales = torch.linspace(0.5 if longest > 1 else 1, longest, 500)[:, None]
    return (
        data.query[:queries] * (1.3 if longest > 1 else 1),
        data.support * scales,
        data.support_labels,
    )


@sizes
@lengths
def test_refactor_query(target, queries, longest):
    query, keys, _ = problem(queries, longest)
    z = ops.refactor_query(target.put(query), target.put(keys), backend=target.backend).cpu()
    exact = reference.refactor_query(query.double(), keys.double())
    assert z.shape == exact.shape
    assert ((z - exact).norm(dim=1) <= target.bound()).all()
    assert ((z.norm(dim=1) - 1).abs() < 1e-6).all()


@sizes
@lengths
@pytest.mark.parametrize("form", ["labels", "one-hot", "soft", "signed", "column"])
def test_cache_logits(target, queries, longest, form):
    query, keys, labels = problem(queries, longest)
    values = {
        "labels": labels,
        "one-hot": torch.nn.functional.one_hot(labels),
        "soft": randn(500, 9).softmax(dim=1),
        "signed": randn(500, 70),
        "column": randn(500, 1).abs(),
    }[form]
    found = ops.cache_logits(target.put(query), target.put(keys), values, 7, backend=target.backend)
    exact = reference.cache_logits(query.double(), keys.double(), values, 7)
    assert_within(found, (0 * exact, exact), target.bound())


def test_num_classes_adds_empty_columns(target):
    query, keys, labels = map(target.put, problem(5, 1))
    found = ops.cache_logits(query, keys, labels, num_classes=40, backend=target.backend)
    assert found.shape == (5, 40)
    assert found[:, :9].all()
    assert not found[:, 9:].any()


@pytest.mark.parametrize("scale", [1e-20, 1e10])
def test_keys_of_extreme_length(target, scale):
    query, keys, _ = problem(MANY, 1)
    query, keys = query / scale, keys * scale
    z = ops.refactor_query(target.put(query), target.put(keys), backend=target.backend).cpu()
    assert (z - reference.refactor_query(query.double(), keys.double())).norm(
        dim=1
    ).max() < target.bound()


@pytest.mark.parametrize("queries", [1, SOME, MANY])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["query", "keys"])
@pytest.mark.parametrize("op", ["refactor_query", "cache_logits"])
def test_rows_that_are_not_finite(target, queries, bad, where, op):
    query, keys, labels = problem(queries, 1)
    row = queries - 1 if where == "query" else 77
    {"query": query, "keys": keys}[where][row, 5] = bad
    arguments = [target.put(query), target.put(keys)] + [labels] * (op == "cache_logits")
    if target.device == "cpu" or (target.backend, where) == ("triton", "keys"):
        with pytest.raises(ValueError, match=f"{where} row {row} holds"):
            getattr(ops, op)(*arguments, backend=target.backend)
    else:
        assert getattr(ops, op)(*arguments, backend=target.backend)[-1].isnan().any()


def test_overflow_is_refused():
    query, keys, labels = problem(4, 1)
    with pytest.raises(ValueError, match="overflows float32"):
        ops.cache_logits(15 * query, 15 * keys, labels)


def test_leading_dimensions():
    query, keys, labels = problem(30, 1)
    assert ops.refactor_query(query.view(5, 6, 100), keys).shape == (5, 6, 100)
    assert ops.cache_logits(query[0], keys, labels).shape == (9,)

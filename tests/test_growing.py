import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pointtfa_fast import Adapter
from tests.support import randn, small

DATA = small(120, 20, 24, 6)
X, Y = 3 * DATA.support, DATA.support_labels


@given(
    cuts=st.sets(st.integers(1, 119), min_size=1, max_size=4),
    text=st.booleans(),
    ordered=st.booleans(),
)
def test_the_full_set_equals_one_fit(cuts, text, ordered):
    order = Y.argsort(stable=True) if ordered else torch.arange(120)
    first, *rest = order.tensor_split(sorted(cuts))
    grown = Adapter(DATA.text if text else None, shots=None).fit(X[first], Y[first])
    for part in rest:
        assert grown.add(X[part], Y[part]) is grown
    whole = Adapter(DATA.text if text else None, shots=None).fit(X, Y)
    assert torch.equal(grown.keys, whole.keys)
    assert torch.equal(grown(DATA.query), whole(DATA.query))


@pytest.mark.parametrize(
    ("labels", "settings"),
    [(Y, {"values": "ridge", "discriminant": 0.1}), (randn(120, 6), {})],
    ids=["solved", "dense"],
)
def test_other_values(labels, settings):
    grown = (
        Adapter(DATA.text, shots=None, **settings).fit(X[:70], labels[:70]).add(X[70:], labels[70:])
    )
    whole = Adapter(DATA.text, shots=None, **settings).fit(X, labels)
    torch.testing.assert_close(grown(DATA.query), whole(DATA.query), rtol=1e-3, atol=1e-2)


def test_new_classes_bring_their_text_and_names():
    old, names = Y < 4, list("abcdef")
    adapter = Adapter(DATA.text[:4], shots=None, class_names=names[:4]).fit(X[old], Y[old])
    before = adapter(DATA.query)
    with pytest.raises(ValueError, match="there are 4 classes"):
        adapter.add(X[~old], Y[~old])
    with pytest.raises(ValueError, match="class_names has 4 names but there are 6"):
        adapter.add(X[~old], Y[~old], text_weights=DATA.text)
    assert torch.equal(adapter(DATA.query), before)
    adapter.add(X[~old], Y[~old], text_weights=DATA.text, class_names=names)
    assert torch.equal(adapter(DATA.query), Adapter(DATA.text, shots=None).fit(X, Y)(DATA.query))


def test_a_clustered_cache():
    old = Y < 5
    adapter = Adapter(shots=4).fit(X[old], Y[old])
    keys = adapter.keys
    adapter.add(torch.cat([X[~old], DATA.query[:3]]), torch.cat([Y[~old], torch.zeros(3).long()]))
    assert adapter.class_sizes.tolist() == [4] * 6
    assert torch.equal(adapter.keys[4:20], keys[4:])
    torch.testing.assert_close(adapter.keys[20:], Adapter(shots=4).fit(X, Y).keys[20:])
    pooled = Adapter(shots=4).fit(torch.cat([keys[:4], DATA.query[:3]]), [0] * 7)
    torch.testing.assert_close(adapter.keys[:4], pooled.keys)


def test_refusals():
    with pytest.raises(ValueError, match="no cache yet"):
        Adapter().add(X, Y)
    with pytest.raises(ValueError, match="fit again on all the rows"):
        Adapter(shots=4, values="ridge").fit(X, Y).add(X, Y)
    with pytest.raises(ValueError, match="features row 0 is all zero"):
        Adapter().fit(X, Y).add(0 * X, Y)

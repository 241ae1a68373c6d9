"""The alpha and beta search, and tuning."""

import pytest
import torch

from bench import workloads
from bench.measure import OURS
from pointtfa_fast import Adapter, reference, search


def hoisted_loop(p, labels):
    """The authors' search, with the products that do not depend on beta taken out of the loop."""
    z = reference.refactor_query(p.query, p.keys, p.tau)
    below = z @ p.keys.T - 1
    text = 0 if p.text is None else p.logit_scale * z @ p.text.T
    values, weights, best = reference.value_matrix(p.labels, p.classes).float(), below.clone(), 0
    for beta in search.steps(15, 200):
        cache = torch.mul(below, beta, out=weights).exp_() @ values
        for alpha in search.steps(30, 20):
            best = max(best, int(((text + alpha * cache).argmax(dim=1) == labels).sum()))
    return best / len(labels)


@pytest.mark.parametrize("contender", [OURS, "hoisted loop"])
def test_search(timed, search_case, contender):
    problem, labels = search_case.problem, workloads.dataset(search_case.source).query_labels
    adapter = problem.adapter()

    def run():
        if contender == OURS:
            return adapter.search(problem.query, labels).accuracy
        return hoisted_loop(problem, labels)

    assert timed(search_case, contender, run, float, "{:.2%} best") > 0


@pytest.mark.parametrize(
    ("title", "pinned"),
    [("", {}), (", the paper's method", {"values": "onehot", "discriminant": 0})],
)
def test_tune(timed, tune_case, title, pinned):
    """Quality is the test accuracy, with the full set as the cache."""
    data = workloads.dataset(tune_case.source)
    accuracy = timed(
        tune_case,
        OURS + title,
        lambda: Adapter(data.text, shots=None).tune(data.support, data.support_labels, **pinned),
        lambda adapter: adapter.evaluate(data.query, data.query_labels).accuracy,
        "{:.2%} right",
    )
    assert accuracy > 0

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from plans import SIZE, planned

from tightfit_remat import BudgetError
from tightfit_step import Budget, Ledger, Tracker


def tracked(budget):
    ledger = Ledger(Budget("bytes", budget))
    return ledger, Tracker(ledger)


def test_a_graph_that_cannot_fit_is_refused_before_it_runs():
    (ledger, tracker), ran, told = tracked(3 * SIZE), [], []
    graph = tracker.counted(
        lambda: ran.append(1) or [], planned(ledger, "a", layers=1), on_refusal=told.append
    )
    with pytest.raises(BudgetError, match="of this step needs") as refusal:
        tracker.run(lambda: [graph() for _ in range(9)], (), {})
    assert (len(ran), told, tracker.running) == (2, [refusal.value], None)


def test_what_uncompiled_code_saves_is_counted():
    (ledger, tracker), x = tracked(10**6), torch.ones(SIZE, requires_grad=True)
    with pytest.warns(UserWarning, match="Dynamo did not compile"):
        tracker.run(lambda x: x.exp().exp(), (x,), {})
    assert ledger.latest.uncompiled == 2 * x.nbytes


def test_two_threads_are_two_steps():
    (ledger, tracker), started = tracked(3 * SIZE), threading.Event()
    graph = tracker.counted(list, planned(ledger, "a", layers=1))

    def forward():
        graph()
        started.set()
        time.sleep(0.05)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(tracker.run, forward, (), {})
        assert started.wait(10), other.result()
        tracker.run(graph, (), {})
        other.result()
    assert len(ledger.latest.calls) == 1


def test_the_readme_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0], {})

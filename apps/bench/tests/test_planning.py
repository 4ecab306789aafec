from pathlib import Path

import pytest

import tightfit
from tightfit_bench._planning import compare, effort
from tightfit_measure import load_workload

MIB = 2**20


def test_effort_counts_memory_that_is_freed_again_and_none_from_before():
    earlier = b"x" * (200 * MIB)
    del earlier
    assert effort(lambda: len(b"x" * (100 * MIB))).extra_bytes == pytest.approx(100 * MIB, rel=0.2)


def test_a_failing_call_is_an_error_and_not_a_figure():
    with pytest.raises(RuntimeError, match="status 1"):
        effort(lambda: 1 / 0)


def test_our_partitioner_is_given_the_whole_joint_graph(tmp_path):
    ours = tightfit.partitioner({"remat": {"budget": "60%"}, "compile": {"compiler": "eager"}})

    def spy(joint, *args, **kwargs):
        nodes = len(joint.graph.nodes)
        ours(joint, *args, **kwargs)
        with (tmp_path / "calls").open("a") as calls:
            print(nodes, file=calls)

    workload = load_workload(f"{Path(__file__).with_name('tiny_workload.py')}:build")
    found = compare(workload, spy, repeats=2)
    assert (tmp_path / "calls").read_text().split() == [str(found.nodes)] * 2
    assert all(parameter.grad is None for parameter in workload.model.parameters())

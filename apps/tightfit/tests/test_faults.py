"""Programs that break training compilers give eager's results under every policy."""

import more_fault_cases  # noqa: F401  It adds to CASES.
import pytest
import torch
from fault_cases import CASES

import tightfit

POLICIES = {
    "save_all": {"policy": "save_all"},
    "min_cut_1": {"policy": "min_cut"},
    "min_cut_0.3": {"policy": "min_cut", "saved_ratio": 0.3},
    "min_cut_0": {"policy": "min_cut", "saved_ratio": 0},
    "fastest": {},
    "min": {"budget": "min"},
    "parking": {"budget": "min", "offload": "auto", "max_recompute": 1},
}
QUICK_WITH_INDUCTOR = ("input_reused_after_it_was_cloned", "unused_output")


def combinations():
    for name in CASES:
        for policy in POLICIES:
            for compiler in ("eager", "inductor"):
                is_quick = policy == "min" and compiler == "eager"
                is_quick |= policy == "min_cut_0" and name in QUICK_WITH_INDUCTOR
                yield pytest.param(
                    name, policy, compiler, marks=() if is_quick else pytest.mark.slow
                )


@pytest.mark.filterwarnings("ignore:The data decides the size")
@pytest.mark.parametrize(("name", "policy", "compiler"), list(combinations()))
def test_results_match_eager(fresh, name, policy, compiler):
    spec, steps = {"remat": POLICIES[policy], "compile": {"compiler": compiler}}, []

    def compile(function, **options):
        steps.append(tightfit.compile(function, spec, **options))
        return steps[-1]

    expected = CASES[name](lambda function, **_: function)
    results = CASES[name](compile)
    assert tightfit.report(steps[-1]).graphs
    for got, want in zip(results, expected, strict=True):
        scale = want.double().abs().max().item() if want.numel() else 0
        error = 3e-2 * scale if want.dtype == torch.bfloat16 else 1e-4 * scale + 1e-5
        torch.testing.assert_close(got, want, rtol=0, atol=error if want.is_floating_point() else 0)

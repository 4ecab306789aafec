"""The step's checker refuses each way in which a division can be wrong."""

from dataclasses import replace

import pytest

from tightfit_remat import Aim, Call, Fixed, Option, ScheduleError, StepPlan, StepTrace, check_step

FAST, SMALL = Option(50, 40, 0), Option(25, 5, 5)
CALL = Call("block", (SMALL, FAST), gradients=10)
TRACE = StepTrace((CALL, Fixed(held=7, scratch=3, gradients=2), CALL))
PLAN = StepPlan((SMALL, FAST), (Aim(50, most_held=5), Aim(50, most_held=40)), peak=62)


def test_a_plan_that_just_fits_passes_and_one_byte_less_does_not():
    check_step(TRACE, PLAN, 62)
    with pytest.raises(ScheduleError, match="may hold 62 bytes, over the limit of 61"):
        check_step(TRACE, PLAN, 61)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"aims": PLAN.aims[:1]}, "2 calls"),
        ({"aims": (Aim("min", most_held=5), PLAN.aims[1])}, "no bound"),
        ({"aims": (Aim(50), PLAN.aims[1])}, "no bound"),
        ({"aims": (Aim(24, most_held=5), PLAN.aims[1])}, "Call 0 has no plan"),
        ({"aims": (PLAN.aims[0], Aim(50, most_held=39))}, "Call 1 has no plan"),
        ({"options": (Option(1, 1, 0), FAST)}, "Call 0 has no plan"),
        ({"aims": (Aim(50, most_held=6), PLAN.aims[1])}, "may hold 63"),
        ({"aims": (Aim(51, most_held=5), PLAN.aims[1])}, "may hold 63"),  # only in backward
        ({"peak": 61}, "peaks at 62"),
    ],
)
def test_a_wrong_plan_is_refused(change, cause):
    with pytest.raises(ScheduleError, match=cause):
        check_step(TRACE, replace(PLAN, **change), 62)


def test_tied_calls_need_one_aim():
    tied = replace(CALL, is_tied=True)
    with pytest.raises(ScheduleError, match="other tied calls"):
        check_step(StepTrace((tied, TRACE.items[1], tied)), PLAN, 62)

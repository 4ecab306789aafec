"""Rematerialization policies, with a memory simulator and independent checkers."""

from tightfit_remat._check import check
from tightfit_remat._check_step import check_step
from tightfit_remat._deepen import Stack, UnrepeatableError, deepened
from tightfit_remat._errors import BudgetError, ScheduleError
from tightfit_remat._gathers.regather import regather
from tightfit_remat._plan.plan import Plan, plan
from tightfit_remat._plan.variants import Variant
from tightfit_remat._policies.min_cut import MinCut
from tightfit_remat._policies.peak.search import Peak, frontier
from tightfit_remat._policies.save_all import SaveAll
from tightfit_remat._simulate import simulate
from tightfit_remat._step import Aim, Call, Fixed, Footprint, Option, StepPlan, StepTrace
from tightfit_remat._units import format_size, size_unit

__all__ = [
    "Aim",
    "BudgetError",
    "Call",
    "Fixed",
    "Footprint",
    "MinCut",
    "Option",
    "Peak",
    "Plan",
    "SaveAll",
    "ScheduleError",
    "Stack",
    "StepPlan",
    "StepTrace",
    "UnrepeatableError",
    "Variant",
    "check",
    "check_step",
    "deepened",
    "format_size",
    "frontier",
    "plan",
    "regather",
    "simulate",
    "size_unit",
]

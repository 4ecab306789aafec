"""Rematerialization policies, with a memory simulator and an independent checker."""

from tightfit_remat._check import check
from tightfit_remat._errors import BudgetError, ScheduleError
from tightfit_remat._gathers.regather import regather
from tightfit_remat._plan.plan import Plan, plan
from tightfit_remat._plan.variants import Variant
from tightfit_remat._policies.min_cut import MinCut
from tightfit_remat._policies.peak.search import Peak, frontier
from tightfit_remat._policies.save_all import SaveAll
from tightfit_remat._share import Call, Option, share
from tightfit_remat._simulate import simulate

__all__ = [
    "BudgetError",
    "Call",
    "MinCut",
    "Option",
    "Peak",
    "Plan",
    "SaveAll",
    "ScheduleError",
    "Variant",
    "check",
    "frontier",
    "plan",
    "regather",
    "share",
    "simulate",
]

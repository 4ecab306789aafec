"""Rematerialization policies, with a memory simulator and an independent checker."""

from tightfit_remat._check import check
from tightfit_remat._errors import BudgetError, ScheduleError
from tightfit_remat._min_cut import MinCut
from tightfit_remat._peak import Peak, frontier
from tightfit_remat._plan import Plan, plan
from tightfit_remat._regather import regather
from tightfit_remat._save_all import SaveAll
from tightfit_remat._share import Call, Option, share
from tightfit_remat._simulate import simulate
from tightfit_remat._variants import Variant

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

"""Rematerialization policies, with a memory simulator and independent checkers."""

from tightfit_remat._check import check as check
from tightfit_remat._check_step import check_step as check_step
from tightfit_remat._deepen import Stack as Stack
from tightfit_remat._deepen import UnrepeatableError as UnrepeatableError
from tightfit_remat._deepen import deepened as deepened
from tightfit_remat._errors import BudgetError as BudgetError
from tightfit_remat._errors import ScheduleError as ScheduleError
from tightfit_remat._gathers.regather import regather as regather
from tightfit_remat._plan.plan import Plan as Plan
from tightfit_remat._plan.plan import plan as plan
from tightfit_remat._plan.variants import Variant as Variant
from tightfit_remat._policies.min_cut import MinCut as MinCut
from tightfit_remat._policies.peak.search import Peak as Peak
from tightfit_remat._policies.peak.search import frontier as frontier
from tightfit_remat._policies.save_all import SaveAll as SaveAll
from tightfit_remat._simulate import simulate as simulate
from tightfit_remat._step import Aim as Aim
from tightfit_remat._step import Call as Call
from tightfit_remat._step import Fixed as Fixed
from tightfit_remat._step import Footprint as Footprint
from tightfit_remat._step import Option as Option
from tightfit_remat._step import StepPlan as StepPlan
from tightfit_remat._step import StepTrace as StepTrace
from tightfit_remat._units import format_size as format_size
from tightfit_remat._units import size_unit as size_unit

"""From AOTAutograd's joint graph to a checked plan, and its forward and backward graphs."""

from tightfit_partition._analysis import Analysis as Analysis
from tightfit_partition._analysis import Request as Request
from tightfit_partition._analysis import analyse as analyse
from tightfit_partition._menu import Candidate as Candidate
from tightfit_partition._menu import Menu as Menu
from tightfit_partition._partition import Planned as Planned
from tightfit_partition._partition import check_largest as check_largest
from tightfit_partition._partition import partition as partition
from tightfit_partition._partition import plan_as_traced as plan_as_traced
from tightfit_partition._resizing import Replanner as Replanner
from tightfit_partition._settings import Settings as Settings
from tightfit_partition._variants import split_head_gathers as split_head_gathers

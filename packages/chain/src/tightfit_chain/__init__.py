"""Runs a training step as a chain of blocks, each on its own option."""

from tightfit_chain._deferred.tensor import Deferred as Deferred
from tightfit_chain._find.blocks import Block as Block
from tightfit_chain._find.blocks import Stacks as Stacks
from tightfit_chain._find.blocks import find_stacks as find_stacks
from tightfit_chain._find.callees import modules_of as modules_of
from tightfit_chain._find.callees import named_by as named_by
from tightfit_chain._plan.describe import Host as Host
from tightfit_chain._plan.describe import Situation as Situation
from tightfit_chain._plan.planner import Decision as Decision
from tightfit_chain._plan.planner import Effort as Effort
from tightfit_chain._plan.planner import Planner as Planner
from tightfit_chain._plan.planner import Target as Target
from tightfit_chain._plan.visits import Offer as Offer
from tightfit_chain._plan.visits import Sizes as Sizes
from tightfit_chain._run.graphs import Compiled as Compiled
from tightfit_chain._run.graphs import first_plan as first_plan
from tightfit_chain._run.graphs import run_graph as run_graph
from tightfit_chain._run.job import Finished as Finished
from tightfit_chain._run.job import Job as Job
from tightfit_chain._run.job import Unfit as Unfit
from tightfit_chain._run.job import Untraceable as Untraceable
from tightfit_chain._run.refusals import too_large as too_large
from tightfit_chain._run.step import Step as Step
from tightfit_chain._run.uncompiled import CHECKPOINT as CHECKPOINT
from tightfit_chain._run.uncompiled import Uncompiled as Uncompiled

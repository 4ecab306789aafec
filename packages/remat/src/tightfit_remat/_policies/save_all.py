"""The `save_all` policy: what eager does. Only what the user checkpointed is recomputed."""

from dataclasses import dataclass

import numpy as np

from tightfit_graph import Problem, Schedule
from tightfit_remat._arrays.arrange import Arranger
from tightfit_remat._arrays.tables import Tables


@dataclass(frozen=True)
class SaveAll:
    def __call__(self, problem: Problem) -> Schedule:
        tables = Tables(problem.at(), "roofline")
        late = np.arange(len(tables.reads)) >= problem.boundary
        late[np.array(tables.maker, int)[tables.never_saved]] = True
        return tables.schedule(Arranger(tables).arrange(late).sequence)

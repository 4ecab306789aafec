import json
import subprocess
import sys

import pytest
from stored import FOLDER, NAMES, outcomes


@pytest.mark.parametrize("name", NAMES)
def test_a_real_problem_gets_its_stored_plans(name):
    assert outcomes(name) == json.loads((FOLDER / "plans.json").read_text())[name]


def test_planning_loads_no_torch():
    program = "import sys, tightfit_remat; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

"""Real problems and the plans made of them, which a change that means no change must repeat.

After a change that is meant to alter plans, run this file. After one to `Problem` itself, first run
`store_problems.py` among the app's tests.
"""

import gzip
import hashlib
import json
from pathlib import Path

from tightfit_graph import Problem
from tightfit_remat import BudgetError, MinCut, Peak, SaveAll, Variant, plan

FOLDER = Path(__file__).with_name("data")
NAMES = ("transformer", "convnet", "split_head", "sharded")
SETTINGS = {
    "peak": {"policy": Peak()},
    "peak at 50%": {"policy": Peak(), "fraction": 0.5},
    "peak at min": {"policy": Peak(), "budget": "min"},
    "peak at min, by flops": {"policy": Peak(cost="flops"), "budget": "min"},
    "peak, holding least": {"policy": Peak(effort=0.2), "budget": "min", "most_held": 0},
    "min_cut": {"policy": MinCut()},
    "min_cut at 0.5": {"policy": MinCut(saved_ratio=0.5)},
    "min_cut at 0": {"policy": MinCut(saved_ratio=0)},
    "save_all": {"policy": SaveAll()},
}


def outcomes(name):
    lines = gzip.decompress((FOLDER / f"{name}.jsonl.gz").read_bytes()).decode().splitlines()
    problem, *variants = map(Problem.from_json, lines)
    return {key: outcome(problem, variants, options) for key, options in SETTINGS.items()}


def outcome(problem, variants, options):
    try:
        made = plan(problem, variants=map(Variant, variants), **options)
    except BudgetError as error:
        return f"refused, with a floor of {error.floor}"
    # Empty fields are left out, so that adding one changes no digest.
    spelled = repr(made.schedule).replace(", cuts=()", "").replace(", transfers=()", "")
    digest = hashlib.sha256(spelled.encode()).hexdigest()[:16]
    return f"variant {made.variant}, peak {made.peak}, {made.flops} FLOPs, schedule {digest}"


if __name__ == "__main__":
    plans = {name: outcomes(name) for name in NAMES}
    (FOLDER / "plans.json").write_text(json.dumps(plans, indent=1) + "\n")

"""Holds the strings that several packages spell out equal to the architecture page's list."""

import re
from collections import defaultdict
from pathlib import Path

from tightfit_graph._offload.ops import TRANSFERS

ROOT = Path(__file__).parents[3]
KEY_OR_OP = re.compile(r'"(tightfit_\w+(?=")|tightfit(?:\.|::)\w+(?=[."]))')
ENTRY_POINT_GROUPS = {"tightfit.policies", "tightfit.solvers", "tightfit.compilers"}


def listed():
    """Returns the packages that the page gives for each name."""
    page = (ROOT / "docs" / "internals" / "architecture.md").read_text()
    section = page.partition("## Names that cross packages")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\S+)` \|([^|]*\|[^|]*)\|", section, re.MULTILINE)
    return {name: set(re.findall(r"`(\w+)`", packages)) for name, packages in rows}


def spelled():
    """Returns the packages whose source has each name as a string."""
    found = defaultdict(set)
    for path in [*ROOT.glob("apps/*/src/**/*.py"), *ROOT.glob("packages/*/src/**/*.py")]:
        for name in set(KEY_OR_OP.findall(path.read_text())) - ENTRY_POINT_GROUPS:
            found[name.replace("::", ".")].add(path.relative_to(ROOT).parts[1])
    return found


def test_the_names_that_cross_packages_are_those_that_the_page_lists():
    found = spelled()
    for op in TRANSFERS:  # These take their names from their functions.
        found[op.name().replace("::", ".")].add("graph")
    assert {name: packages for name, packages in found.items() if len(packages) > 1} == listed()

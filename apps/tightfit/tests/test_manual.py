import re
from pathlib import Path

import yaml

import tightfit

PAGE = (Path(__file__).parents[3] / "docs" / "budgets.md").read_text()


def test_the_budgets_page_runs(fresh):
    namespace = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[0], namespace)
    assert namespace["report"].graphs[0].recomputed_flops > 0


def test_its_spec_loads():
    (text,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert tightfit.PipelineSpec(**yaml.safe_load(text)).remat.max_sizes == {"input_ids": (8, 512)}

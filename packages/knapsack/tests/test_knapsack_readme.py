import re
from pathlib import Path


def test_the_readme_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    [example] = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert "assert" in example
    exec(example, {})

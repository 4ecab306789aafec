import re
from pathlib import Path


def test_the_readme_example_runs():
    namespace = {}
    text = (Path(__file__).parents[1] / "README.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], namespace)
    assert namespace["chosen"].budget == 600

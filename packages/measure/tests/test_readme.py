import re
from pathlib import Path


def test_the_example_runs_and_prints_what_its_comments_say(capsys):
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(example, {})
    flops = re.compile(r"[\d.]+ GFLOP")
    assert flops.findall(capsys.readouterr().out) == flops.findall(example)

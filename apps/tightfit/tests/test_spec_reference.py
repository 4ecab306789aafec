"""Keeps the key tables of docs/spec.md in step with the models. Run this file to rewrite them."""

import json
from pathlib import Path

from tightfit._spec.model import COMPILER_KEYS, POLICY_KEYS, PipelineSpec, load_spec

PAGE = Path(__file__).parents[3] / "docs" / "spec.md"
MARK = "<!-- Generated from here on: python apps/tightfit/tests/test_spec_reference.py -->\n"
BOUNDS = {"minimum": "at least", "exclusiveMinimum": "above", "maximum": "at most"}


def allowed(key, field):
    if key in ("policy", "solver", "compiler"):
        return "an installed name"
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    bounds = [f"{words} {field[name]:g}" for name, words in BOUNDS.items() if name in field]
    kinds = field.get("type") or [option["type"] for option in field["anyOf"]]
    kinds = " or ".join([kinds] if isinstance(kinds, str) else kinds)
    return ", ".join([kinds.replace("array", "list").replace("object", "mapping"), *bounds])


def table(title, model, readers):
    def text(item):
        return " ".join(item["description"].split())

    lines = [f"## `{title}`", "", text(model), ""]
    lines += ["| Key | Default | Values | Meaning |", "|---|---|---|---|"]
    for key, field in model["properties"].items():
        only = " and ".join(f"`{stage}`" for stage, keys in readers.items() if key in keys)
        meaning = text(field) + (f" For {only} only." if only else "")
        default = json.dumps(field["default"]).strip('"')
        lines.append(f"| `{key}` | `{default}` | {allowed(key, field)} | {meaning} |")
    return "\n".join(lines) + "\n"


def page():
    models = PipelineSpec.model_json_schema()["$defs"]
    tables = [
        table("graph", models.pop("GraphSpec"), {}),
        table("remat", models.pop("RematSpec"), POLICY_KEYS),
        table("compile", models.pop("CompileSpec"), COMPILER_KEYS),
        table("compile.regions", models.pop("RegionSpec"), {}),
        table("runtime", models.pop("RuntimeSpec"), {}),
    ]
    assert not models, "a section has no table"
    return "\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *tables])


def test_the_reference_is_current():
    assert PAGE.read_text() == page(), f"Run: python {__file__}"


def test_the_pages_example_is_the_default_spec_with_a_budget(tmp_path):
    example = PAGE.read_text().partition("```yaml\n")[2].partition("```")[0]
    (tmp_path / "spec.yaml").write_text(example)
    assert load_spec(tmp_path / "spec.yaml") == load_spec(None, budget="6GiB")


if __name__ == "__main__":
    PAGE.write_text(page())

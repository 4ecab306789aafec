import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tightfit._spec.file import MAX_BYTES
from tightfit._spec.model import PipelineSpec, SpecError, load_spec

DATA = {"version": 1, "remat": {"budget": "6GiB", "effort": 10}, "compile": {"compiler": "eager"}}
CLEAN = "version: 1\nremat:\n  budget: 6GiB\n  effort: 10\ncompile:\n  compiler: eager\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("specs") / "spec.yaml"

    def load(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_spec(path)

    return load


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "UTF-8 mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "Notepad's Unicode": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "comments": "# caf\u00e9\tau lait\n" + CLEAN.replace("\n", "  # why\n\n"),
    "document marks": f"---\n{CLEAN}---\n",
    "pasted from a page": CLEAN.replace(" ", "\u00a0"),
    "capitals": CLEAN.upper(),
    "spaced unit": CLEAN.replace("6GiB", "6 GiB"),
    "short unit": CLEAN.replace("6GiB", "'6G'"),
    "leading zero": CLEAN.replace("10", "010"),
    "exponent": CLEAN.replace("10", "1e1"),
    "Python's None": CLEAN + "graph:\n  dump: None\n",
    "empty section": CLEAN + "runtime:\n",
    "compact JSON": json.dumps(DATA, separators=(",", ":")),
    "JSON with a comment": "// why\n" + json.dumps(DATA),
    "full-width letters": CLEAN.replace("eager", "\uff45ager"),
    "JSON with tabs": json.dumps(DATA, indent="\t"),
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_spec_as_people_save_it_reads_like_the_clean_form(load, form):
    assert load(SAME_AS_CLEAN[form]) == load_spec(DATA)


@pytest.mark.parametrize("content", ["", "\ufeff", "# nothing yet\n", "---\n", "{}"])
def test_an_empty_file_is_the_default_spec(load, content):
    assert load(content) == PipelineSpec()


def test_anchors_merges_and_plain_values_reach_inductor_as_python_values(load):
    first, second = load(
        "compile:\n  compiler: regional\n  regions:\n"
        "    - &base {ops: mm, inductor_configs: {a: off, b: 1e-3, c: '1', d: ~, e: 2020-01-01}}\n"
        "    - {<<: *base, ops: [add, mul]}\n"
    ).compile.regions
    expected = {"a": False, "b": 0.001, "c": "1", "d": None, "e": "2020-01-01"}
    assert first.inductor_configs == second.inductor_configs == expected
    assert (first.ops, second.ops) == (("mm",), ("add", "mul"))


ALIAS_BOMB = "k0: &k0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
ALIAS_TOWER = "k0: &k0 x\n" + "".join(f"k{n}: &k{n} [*k{n - 1}]\n" for n in range(1, 40))


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (CLEAN.replace("effort", "Efort"), 4, "Did you mean 'effort'"),
        (CLEAN.replace("effort", "budget"), 4, "duplicate key 'budget', first given on line 3"),
        (CLEAN + "Remat: {}\n", 7, "duplicate key"),
        (CLEAN.replace("  effort", "\teffort"), 4, "a tab"),
        (CLEAN.replace("10", "-1"), 4, "out of range"),
        (CLEAN.replace("10", "-1").replace("\n", "\r\n").encode("utf-16"), 4, "out of range"),
        (CLEAN.replace("effort: 10", "solver: dp"), 4, "'peak' does not use it"),
        (CLEAN.replace("version: 1", "version: 2"), 1, "upgrade tightfit"),
        (CLEAN.replace("6GiB", "6"), 3, "ambiguous"),
        (CLEAN.replace("6GiB", "[6GiB"), 4, "not valid YAML"),
        (CLEAN + "---\n" + CLEAN, 7, "second document"),
        (CLEAN.encode() + b"# caf\xe9\n", 7, "Save the file as UTF-8"),
        (CLEAN + "\x07", 7, "control character"),
        (f"```yaml\n{CLEAN}```\n", 1, "Markdown fence"),
        (CLEAN.replace("eager", ""), 6, "an empty value is not an installed compiler"),
        ("- remat\n", 1, "'key: value' lines"),
        ("compile:\n regions:\n - ops: mm\n - name: x\n   op: mm\n", 5, r"regions\[1\].op: unk"),
        ("compile:\n  regions:\n    - modules: *mlp\n", 3, "put it in quotes"),
        ("remat: &loop {policy: *loop}\n", 1, "no complete anchor"),
        ("? [a]\n: 1\n", 1, "plain name"),
        ("remat:\n  <<: 3\n", 2, "merges only"),
        pytest.param("[" * 100_000, 1, "limit of 20 levels", id="nesting"),
        pytest.param(ALIAS_TOWER, 21, "limit of 20 levels", id="nesting by aliases"),
        pytest.param(ALIAS_BOMB, 4, "limit of 5000 values", id="aliases"),
    ],
)
def test_a_mistake_is_given_with_file_line_and_cause(load, content, line, cause):
    with pytest.raises(SpecError, match=rf"spec\.yaml:{line}: .*{cause}"):
        load(content)


def test_a_tag_is_refused_and_runs_nothing(load, tmp_path):
    with pytest.raises(SpecError, match=r"the tag !!python/object/apply:os\.mkdir is not allowed"):
        load(f"remat: !!python/object/apply:os.mkdir ['{tmp_path / 'made'}']")
    assert not (tmp_path / "made").exists()


def test_the_size_limit_is_one_mebibyte(load):
    assert load("#" * MAX_BYTES) == PipelineSpec()
    with pytest.raises(SpecError, match="over the 1 MiB limit"):
        load("#" * (MAX_BYTES + 1))


def test_a_path_that_is_not_a_file_is_named(tmp_path):
    (tmp_path / "spec.yaml").touch()
    with pytest.raises(SpecError, match=r"spec\.yml: no such file\. Did you mean .*spec\.yaml"):
        load_spec(tmp_path / "spec.yml")
    with pytest.raises(SpecError, match="cannot be read"):
        load_spec(str(tmp_path))


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    start=st.integers(0, len(CLEAN)),
    removed=st.integers(0, 8),
    typed=st.text(" \t\n:-[]{}&*!|>'\"%#,?\\<0e.U", max_size=6),
)
def test_any_slip_of_the_hand_gives_a_spec_or_a_placed_error(load, start, removed, typed):
    try:
        outcome = load(CLEAN[:start] + typed + CLEAN[start + removed :])
    except SpecError as error:
        outcome = str(error)
    assert isinstance(outcome, PipelineSpec) or re.search(r"spec\.yaml:\d+: ", outcome)

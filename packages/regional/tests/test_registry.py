import sys

import pytest
import torch
from aot_harness import compiled, leaf, step

from tightfit_regional import Compiler, SettingsError, compiler


@pytest.mark.parametrize(
    "name", ["checked", "eager", "inductor", "print", "regional", "torchscript"]
)
def test_built_ins_are_found_by_their_entry_points(name):
    assert isinstance(compiler(name), Compiler)


def test_an_installed_package_adds_its_own(tmp_path, monkeypatch):
    (tmp_path / "my_compiler.py").write_text("def make(level):\n    return ('mine', level)\n")
    info = tmp_path / "my_compiler-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-compiler\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tightfit.compilers]\nmine = my_compiler:make\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert compiler("mine", level=3) == ("mine", 3)
    del sys.modules["my_compiler"]


def test_an_unknown_name_gets_near_matches():
    with pytest.raises(SettingsError, match="Did you mean 'regional'"):
        compiler("regonal")


def test_an_unknown_option_lists_the_known_ones():
    with pytest.raises(SettingsError, match=r"'region'.*takes regions, inductor_configs"):
        compiler("regional", region=[])
    with pytest.raises(SettingsError, match="takes no options"):
        compiler("eager", stock=True)


def test_print_shows_both_graphs_and_runs_them(capsys):
    x = leaf(3, 4)
    ours = step(compiled(lambda x: x.sin(), compiler("print")), x)
    torch.testing.assert_close(ours, step(torch.sin, x))
    forward, backward = capsys.readouterr().out.split("# backward graph")
    assert "aten.sin.default" in forward
    assert "aten.cos.default" in backward

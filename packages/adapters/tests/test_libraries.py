"""Each adapter's versions and names, against the installed library."""

import importlib
import importlib.util
import re
import subprocess
import sys
import types
import warnings
from pathlib import Path

import pytest

from tightfit_adapters._adapters import KINDS
from tightfit_adapters._library import Library
from tightfit_adapters._trainers import LIBRARIES

README = (Path(__file__).parents[1] / "README.md").read_text()
ALL = [*filter(None, (kind.library for kind in KINDS)), *LIBRARIES]


@pytest.mark.parametrize("library", ALL, ids=lambda library: library.module)
def test_the_installed_version_is_a_tested_one_with_every_name(library):
    assert " to ".join(dict.fromkeys(library.tested)) in README
    if not importlib.util.find_spec(library.module.partition(".")[0]):
        pytest.skip(f"{library.name} is not installed")
    importlib.import_module(library.module)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tightfit was tested")
        assert library.is_usable()


@pytest.fixture
def library(monkeypatch, tmp_path):
    def make(version, need="imaginary:outer inner"):
        module, source = types.ModuleType("imaginary"), tmp_path / "imaginary.py"
        source.write_text("def outer():\n    def inner(): ...")
        vars(module).update(outer=print, __file__=str(source), __version__=version)
        monkeypatch.setitem(sys.modules, "imaginary", module)
        return Library("imaginary", "imaginary", ("1.9", "1.10"), (need,))

    monkeypatch.setattr("tightfit_adapters._library._WARNED", set())
    return make


@pytest.mark.parametrize("version", ["1.8.9", "1.11.0.dev0", "2"])
def test_another_version_is_warned_of_once(library, version):
    with pytest.warns(UserWarning, match=rf"1\.9 to 1\.10, and this is {version}.*==1\.10") as said:
        assert [library(version).is_usable() for _ in range(2)] == [True, True]
    assert len(said) == 1


@pytest.mark.parametrize("need", ["imaginary:gone", "imaginary.gone:outer", "imaginary:outer gone"])
@pytest.mark.parametrize("version", ["1.9.0", "3.0"])
def test_a_name_that_is_gone_is_an_error(library, version, need):
    with pytest.raises(RuntimeError, match=f"`{need}`, which imaginary {version} does not have"):
        library(version, need).is_usable()


def test_a_version_from_before_the_name_goes_without_and_is_told_so(library):
    with pytest.warns(UserWarning, match="lacks `imaginary:later`"):
        assert not library("1.2", "imaginary:later").is_usable()


def test_the_readmes_example_runs_and_imports_no_training_library():
    example = re.findall(r"```python\n(.*?)```", README, re.DOTALL)[0]
    names = {library.module.partition(".")[0] for library in ALL}
    program = f"{example}\nimport sys\nassert not {names} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)

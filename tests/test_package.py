"""The package as a user installs and imports it."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxelm as je

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_importing_loads_neither_matplotlib_nor_scikit_learn_until_asked():
    script = """
import sys, jaxelm
assert not {"matplotlib", "sklearn", "pandas"} & set(sys.modules)
assert jaxelm.plot is sys.modules["jaxelm.plot"]
"""
    run(sys.executable, "-c", script, cwd=ROOT)


def test_no_module_shares_its_name_with_a_function():
    for package in (je, je.basis):
        modules = {path.stem for path in Path(package.__file__).parent.glob("*.py")}
        assert all(inspect.ismodule(getattr(package, n)) for n in modules & set(package.__all__))


def test_every_public_name_is_documented():
    listed = set(re.findall(r"^::: jaxelm\.(\w+)", (ROOT / "docs/api.md").read_text(), re.M))
    assert listed == {*je.__all__, "plot", "sklearn"}
    for name in listed:
        item = getattr(je, name)
        members = [getattr(item, n) for n in item.__all__] if inspect.ismodule(item) else []
        assert all(member.__doc__ for member in [item, *members]), name


@pytest.mark.examples
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_quickstart(tmp_path, source):
    pip = sys.executable, "-m", "pip", "-q"
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--target", tmp_path, requirement)
    assert (tmp_path / "jaxelm/py.typed").exists()

    # The script's own folder comes first on the path, so this copy is the one imported.
    script = (ROOT / "examples/quickstart.py").read_text() + "\nprint(je.__file__)"
    (tmp_path / "quickstart.py").write_text(script)
    printed = run(sys.executable, "quickstart.py", cwd=tmp_path)
    errors = [float(number) for number in re.findall(r"test RMSE (\S+)", printed)]
    assert str(tmp_path) in printed
    assert len(errors) == 3
    assert max(errors) < 0.15
    assert (tmp_path / "out/quickstart.png").stat().st_size > 10_000

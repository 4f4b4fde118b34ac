"""The package as a user installs and imports it."""

import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxelm as je

ROOT = Path(__file__).resolve().parents[1]


def public_objects(package, names, prefix=""):
    """Every public function and class, by its dotted name."""
    for name in names:
        item = getattr(package, name)
        if inspect.ismodule(item):
            yield from public_objects(item, item.__all__, f"{name}.")
        else:
            yield prefix + name, item


PUBLIC = dict(public_objects(je, [*je.__all__, "plot", "sklearn"]))
FUNCTIONS = [name for name, item in PUBLIC.items() if not inspect.isclass(item)]
WITH_EXAMPLES = [name for name, item in PUBLIC.items() if ">>>" in (item.__doc__ or "")]


def section(name, title):
    """The indented lines under a heading of a public docstring, or nothing."""
    found = re.search(rf"^{title}:\n((?:(?: .*)?\n)+)", inspect.getdoc(PUBLIC[name]) + "\n", re.M)
    return found[1] if found else ""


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


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_docstring_gives_every_argument_the_result_and_an_example(name):
    described = re.findall(r"^ {4}\**(\w+):", section(name, "Args"), re.M)
    assert sorted(described) == sorted(inspect.signature(PUBLIC[name]).parameters)
    returns_nothing = inspect.signature(PUBLIC[name]).return_annotation is None
    assert returns_nothing or section(name, "Returns").strip()
    assert ">>>" in section(name, "Example")


@pytest.mark.examples
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_example_of_a_docstring_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jax": jax, "jnp": jnp, "np": np, "je": je}
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(PUBLIC[name]), names, name, None, 0
    )
    report = []
    with jax.numpy_rank_promotion("allow"):  # As in a user's program.
        result = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert result.attempted
    assert not result.failed, "".join(report)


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
    assert (tmp_path / f"jaxelm-{je.__version__}.dist-info").exists()

    # The script's own folder comes first on the path, so this copy is the one imported.
    script = (ROOT / "examples/quickstart.py").read_text() + "\nprint(je.__file__)"
    (tmp_path / "quickstart.py").write_text(script)
    printed = run(sys.executable, "quickstart.py", cwd=tmp_path)
    errors = [float(number) for number in re.findall(r"test RMSE (\S+)", printed)]
    assert str(tmp_path) in printed
    assert len(errors) == 3
    assert max(errors) < 0.15
    assert (tmp_path / "out/quickstart.png").stat().st_size > 10_000

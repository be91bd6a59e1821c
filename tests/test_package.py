import ast
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["_plumbing", "_inputs", "kernel", "method", "data", "datasets", "_search", "_audit"]
LAYERS += ["_estimators", "_commands", "paper", "_studies", "cli"]


def own_imports():
    """Each module's parts, with those of a module that it imports, and the statement."""
    for path in (ROOT / "wmmd").rglob("[!_]*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                target = (*(parts[: -node.level] if node.level else []), *node.module.split("."))
                if target[0] == "wmmd":
                    yield parts, target, node


def test_imports_run_one_way():
    for parts, target, _ in own_imports():
        assert LAYERS.index(target[1]) <= LAYERS.index(parts[1]), (parts, target)


def test_no_imports_run_in_a_circle():
    graph = TopologicalSorter()
    for parts, target, _ in own_imports():
        graph.add(parts, target)
    order = list(graph.static_order())  # which refuses a circle
    assert order.index(("wmmd", "_audit", "effects")) < order.index(("wmmd", "_audit", "page"))


def test_a_folder_of_notebooks_is_a_package_and_a_notebook_a_module():
    for path in (ROOT / "wmmd").glob("*/[!_]*.py"):
        source = re.search(r"File to edit: .*/\d+_(\w+)/\d+_(\w+)\.ipynb", path.read_text("utf-8"))
        assert source.groups() == (path.parent.name.lstrip("_"), path.stem)
    assert max((ROOT / "nbs").glob("[0-9]*/*.ipynb")).stem.endswith("_figures")


def test_a_public_name_means_one_thing():
    names = Counter()
    for path in (ROOT / "wmmd").rglob("[!_]*.py"):
        (listed,) = re.findall(r"^__all__ = (\[.*?\])", path.read_text("utf-8"), re.M | re.S)
        names.update(set(ast.literal_eval(listed)))
    assert [name for name, count in names.items() if count > 1] == []


def test_an_underscore_means_used_only_in_this_module():
    for parts, _, node in own_imports():
        assert not [name.name for name in node.names if name.name.startswith("_")], parts


@pytest.mark.exhaustive
def test_a_wheel_works_outside_the_checkout(tmp_path, patients):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "wmmd", source / "wmmd", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "settings.ini", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    wheel = next(tmp_path.glob("*.whl"))
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", wheel], check=True)

    patients.to_csv(tmp_path / "t.csv", index=False)
    script = """
import sys
sys.modules.update(nbdev=None, fastcore=None, triton=None)
import wmmd.cli
assert "site" in wmmd.cli.__file__
sys.exit(wmmd.cli.main("fit t.csv --label diagnosis --aux site --method reweighted --out m".split()))
"""
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "m" / "model.json").exists()


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="pyarrow 15 has no wheel for this Python")
def test_the_oldest_pyarrow_and_pandas(tmp_path):
    oldest = ["pyarrow==15.0.0", "pandas==2.2.0", "numpy==1.26.4", "scipy==1.13.1", "contourpy<1.3"]
    install = [sys.executable, "-m", "pip", "--quiet", "install", "--target", tmp_path]
    subprocess.run([*install, *oldest], check=True)
    tests = [
        "tests/test_new_data.py",
        "tests/test_readers.py",
        "-k",
        "not (texts or seldom or gib)",
    ]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests], check=True, cwd=ROOT, env=environment
    )

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = "device files together progress spellings jobs kernel method data datasets app paper cli".split()  # noqa: SIM905
NOTEBOOKS = sorted(
    path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts
)


def test_imports_run_one_way():
    for path in (ROOT / "wmmd").rglob("[!_]*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                target = [*(parts[: -node.level] if node.level else []), *node.module.split(".")]
                if target[0] == "wmmd":
                    assert LAYERS.index(target[1]) <= LAYERS.index(parts[1]), (path, node.module)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebooks_hold_one_clean_run(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert not [output for output in outputs if output["output_type"] == "error"]
    assert str(ROOT) not in json.dumps(outputs) and "it/s" not in json.dumps(
        [o.get("text") for o in outputs]
    )


def test_the_readme_example(capsys):
    exec((ROOT / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0], {})
    assert abs(float(capsys.readouterr().out) - 0.84) < 0.03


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

"""The notebooks can be read as they are committed."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(
    path for path in (ROOT / "nbs").rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts
)
PAGES = [*NOTEBOOKS, *sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
ILLUSTRATED = {"nbs", "01_tutorials", "02_kernel", "04_method", "05_search"}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == kind]


def prose(path):
    if path.suffix == ".md":
        return path.read_text(encoding="utf-8")
    return "\n".join("".join(cell["source"]) for cell in cells(path, "markdown"))


@each(NOTEBOOKS)
def test_a_notebook_shows_one_clean_run(path):
    code = cells(path, "code")
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert outputs and not [output for output in outputs if output["output_type"] == "error"]
    assert str(ROOT) not in json.dumps(outputs)
    assert not re.search(
        "it/s|Compiling wmmd|ipykernel_", json.dumps([o.get("text") for o in outputs])
    )
    if path.parent.name in ILLUSTRATED:
        assert any("image/png" in output.get("data", {}) for output in outputs)


@each(PAGES)
def test_every_link_leads_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", prose(path)):
        page = path.parent / target if target else path
        assert page.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(page).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], target

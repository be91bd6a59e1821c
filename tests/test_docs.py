"""Every snippet in the README, CONTRIBUTING.md and docs/ runs, on small stand-ins for its files."""

import re
import runpy
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from wmmd._studies import benchmarks
from wmmd.datasets import digits, patient_table
from wmmd.kernel.bench import _PEERS, SHAPES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
ALWAYS_RUN = "README", "CONTRIBUTING", "audit", "loss", "roles"  # the others take minutes
# The last of two equal flags wins, so these make a documented command small.
SMALL_BACKBONE = ["--encoder", "resnet18.a1_in1k", "--size", "32"]
ONE_SMALL_JOB = ["--profile", "smoke", "--max-jobs", "1", "--steps", "2"]


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def pages_with(language):
    found = [
        pytest.param(page, marks=() if page.stem in ALWAYS_RUN else pytest.mark.exhaustive)
        for page in PAGES
        if blocks(page, language)
    ]
    return pytest.mark.parametrize("page", found, ids=lambda page: page.stem)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_snippet_is_of_a_kind_that_is_run(page):
    fences = re.findall(r"^\s*```(.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    assert set(fences[::2]) <= {"python", "sh"}


@pages_with("python")
def test_python_snippets(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in blocks(page, "python"):
        exec(block, namespace)
    if page.name == "README.md":
        assert abs(float(capsys.readouterr().out) - 0.84) < 0.02


def write_tables(folder):
    table = patient_table(240, agreement=0.7).assign(patient=np.arange(240))
    table.to_excel(folder / "visits.xlsx", index=False)
    table.to_csv(folder / "new.csv", index=False)
    notes = table.assign(note=[f"The marker is {m:.0f}." for m in table["marker"]])
    notes.to_csv(folder / "notes.csv", index=False)
    heart = table.drop(columns="patient").rename(columns={"diagnosis": "disease"})
    heart["hospital"] = heart.pop("clinic").mask(heart.index % 3 == 0, "town")
    heart.to_csv(folder / "heart.csv", index=False)
    heart[:100].to_csv(folder / "new-site.csv", index=False)
    return table


def write_scans(folder, table):
    pixels, y, aux = (column[: len(table)] for column in digits("validation", agreement=0.7))
    scans = table.assign(diagnosis=np.where(y, "ill", "well"), scanner=np.where(aux, "new", "old"))
    scans["path"] = [f"scans/{r.scanner}/{r.diagnosis}/{r.Index}.png" for r in scans.itertuples()]
    for path, picture in zip(scans["path"], pixels, strict=True):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        to_pil_image(picture).save(folder / path)
    for name in ("scans.csv", "new-scans.csv"):
        scans.to_csv(folder / name, index=False)
    (folder / "DATA/waterbirds").mkdir(parents=True)
    scans.assign(
        img_filename="../../" + scans["path"],
        y=y.numpy(),
        place=aux.numpy(),
        split=np.arange(len(scans)) % 3,
    ).to_csv(folder / "DATA/waterbirds/metadata.csv", index=False)


def write_birds(folder):
    rng = np.random.default_rng(0)
    kinds = {"cub/images/A_Gull": 60, "cub/images/A_Warbler": 60}
    for kind, count in (kinds | {"scenes/land": 10, "scenes/water": 10}).items():
        for k in range(count):
            path = folder / "DATA" / kind / f"{k}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8)).save(path)
            if kind in kinds:
                mask = folder / "DATA" / kind.replace("images", "segmentations") / f"{k}.png"
                mask.parent.mkdir(parents=True, exist_ok=True)
                Image.new("L", (16, 16), 128).save(mask)


def small(arguments):
    """A `wmmd` command's arguments, with those that make it quick."""
    if arguments[0] in ("fit", "scan", "label") and (
        "--image" in arguments or Path(arguments[1]).is_dir()
    ):
        return arguments + SMALL_BACKBONE
    if arguments[0] == "reproduce":
        return (
            arguments + ONE_SMALL_JOB + ([] if "--scheduler" in arguments else ["--workers", "1"])
        )
    return arguments


def start_dask(arguments, port, stack):
    """A scheduler or a worker that listens on 127.0.0.1 alone, until the test ends."""
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    local += ["--port", str(port)] if arguments[0] == "scheduler" else ["--no-nanny"]
    process = stack.enter_context(
        subprocess.Popen([sys.executable, "-m", "dask", *arguments, *local])
    )
    stack.callback(process.kill)


def commands(page, port):
    for block in blocks(page, "sh"):
        block = block.replace("\\\n", "").replace("HOST:8786", f"127.0.0.1:{port}")
        for line in re.split(r"\n|&&", block):
            if words := shlex.split(
                re.sub(r"^\s*CUDA_VISIBLE_DEVICES=\d ", "", line), comments=True
            ):
                yield words


@pages_with("sh")
def test_shell_snippets(page, tmp_path, monkeypatch, cli, brief):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(SHAPES, "cpu", [(64, 8)])
    monkeypatch.setitem(SHAPES, "cuda", [(64, 8)])
    monkeypatch.setitem(_PEERS, "torch.compile", _PEERS["eager"])  # compiling takes half a minute
    monkeypatch.setattr(benchmarks, "_BEYOND_THE_PEERS", [500])
    table = write_tables(tmp_path)
    write_scans(tmp_path, table)
    write_birds(tmp_path)
    if page.name == "audit.md":
        table.assign(p_ill=table["marker"].rank(pct=True)).to_csv("predictions.csv")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    with ExitStack() as stack:
        for words in commands(page, port):
            match words:
                case ["wmmd", *arguments] | ["python", "-m", "wmmd.cli", *arguments]:
                    assert cli(*small(arguments))
                case ["dask", *arguments]:
                    start_dask(arguments, port, stack)
                case ["python", "dev.py", "demo"]:
                    demo = runpy.run_path(ROOT / "dev.py")["TASKS"]["demo"]
                    demo.__globals__["run"] = lambda _, *arguments: cli(*arguments)
                    demo()
                    assert Path("runs/demo/shift.png").exists()
                # These two are the test run itself.
                case ["python", "dev.py", "test"]:
                    assert "python dev.py test" in (ROOT / ".ci/run").read_text()
                case ["python", "-m", "pytest", path]:
                    assert list((ROOT / path).glob("test_*.py"))
                case _:
                    pytest.fail(f"no test runs {shlex.join(words)}")

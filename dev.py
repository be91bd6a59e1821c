"""Set up `.venv` with nothing but Python, and run one task in it.

python dev.py demo    remove most of a shortcut from embedded digits
python dev.py test    nbdev_test and pytest; with --all, the exhaustive tests too
python dev.py lint    ruff, mypy, and a check that wmmd/ is what the notebooks export
python dev.py lab     open the notebooks in JupyterLab
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")


def run(program: str, *arguments: str, **variables: str) -> None:
    environment = {**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables}
    if status := subprocess.call([BIN / program, *arguments], cwd=ROOT, env=environment):
        sys.exit(status)


def install(extras: str) -> None:
    """Install the package, unless this version of its requirements is there already."""
    digest = hashlib.sha256((ROOT / "settings.ini").read_bytes() + extras.encode()).hexdigest()
    stamp = VENV / f"installed-{digest[:12]}"
    if not stamp.exists():
        print("Installing into .venv. PyTorch is large, so the first time takes a few minutes.")
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
        run("python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}")
        stamp.touch()


def test() -> None:
    everything = "--all" in sys.argv
    # Compile the CPU kernel once, before the workers all want it.
    run("python", "-c", "import torch, wmmd; wmmd.mmd2(torch.ones(2), [0, 1], sigma=1)")
    # Tests run side by side, and threads that wait for a busy core are very slow.
    flags = ["--flags", "exhaustive"] if everything else []
    run("nbdev_test", "--timing", *flags, OMP_NUM_THREADS="1")
    options = [
        "-q",
        "-rsf",
        "--durations=10",
        "--dist=worksteal",
        f"-n{min(4, os.cpu_count() or 1)}",
    ]
    run("pytest", *options, *([] if everything else ["-m", "not exhaustive"]), OMP_NUM_THREADS="1")


def lint() -> None:
    def exported() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in (ROOT / "wmmd").rglob("*.py")}

    before = exported()
    run("nbdev_export")
    if stale := sorted({path.name for path, _ in before.items() ^ exported().items()}):
        sys.exit(f"wmmd/ was stale ({', '.join(stale)}): commit the new export")
    run("ruff", "check", ".")
    run("ruff", "format", "--check", ".")
    run("mypy")


TASKS = {
    "demo": lambda: run("wmmd", "demo"),
    "test": test,
    "lint": lint,
    "lab": lambda: run("jupyter", "lab", "nbs"),
}

if __name__ == "__main__":
    if sys.argv[1:] not in [*([task] for task in TASKS), ["test", "--all"]]:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036 (this script runs before anything is installed)
        sys.exit("wmmd needs Python 3.11 or later")
    install("" if sys.argv[1] == "demo" else "[dev,text,dicom,onnx,compare,cluster,triton]")
    TASKS[sys.argv[1]]()

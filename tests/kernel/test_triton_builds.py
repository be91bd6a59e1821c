import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


# The H100 gives a block 227 KB. The A100 gives 163, but consumer cards of its kind only 99.
@pytest.mark.parametrize("architecture, kilobytes", [(80, 99), (90, 227)])
def test_every_launch_compiles_and_fits(architecture, kilobytes):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_triton.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(script.parents[2])}
    done = subprocess.run(
        [sys.executable, script, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {report["kernel"] for report in reports} == {"_prepare", "_gram_parts", "_fused_pass"}
    for report in reports:
        assert report["cubin"] and report["shared"] <= kilobytes * 1024, report
        assert not report["atomics"], report
        settings = report["settings"]
        if report["kernel"] != "_prepare" and (
            settings.get("GRADIENT", True) or not settings["PARTS"]
        ):
            assert report["tensor_cores"], report

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"_share_out", "_scale_shares", "prepare_rows", "_fused_pass", "_mend", "_finish"}
MOST_SPILLED = 256  # bytes a thread
TENSOR_MEMORY = 512  # columns, on sm_100. A kernel that needs more compiles to nothing.


# The H100 and B200 give a block 227 KB. The A100 gives 163, but consumer cards only 99.
@pytest.mark.parametrize(
    "architecture, kilobytes",
    [
        (100, 227),
        *(
            pytest.param(*card, marks=pytest.mark.exhaustive)
            for card in [(80, 99), (89, 99), (90, 227), (120, 99)]
        ),
    ],
)
def test_every_launch_compiles_and_fits(architecture, kilobytes):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_triton.py")
    path = os.pathsep.join([str(script.parents[2]), *sys.path])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, script, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines()]
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["shared"] <= kilobytes * 1024 and report["STACK"] <= MOST_SPILLED, report
        assert report["tensor_memory"] <= TENSOR_MEMORY and not report["atomics"], report
        if report["kernel"] == "_fused_pass":
            assert report["tensor_cores"] and not report["float64_tiles"], report

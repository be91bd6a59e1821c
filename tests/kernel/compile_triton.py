"""Compile every launch for one architecture, with no GPU, and print a line of JSON for each."""

import json
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from wmmd.kernel import gpu

TYPES = {
    **dict.fromkeys(["x", "high", "low", "norm", "parts"], "*fp32"),
    **dict.fromkeys(["mean", "sigma", "u", "own", "witness", "gradient"], "*fp64"),
    **dict.fromkeys(["cell", "stratum"], "*i64"),
    **dict.fromkeys(["n", "d", "count"], "i32"),
}


def build(kernel, settings, ones=("count",), aligned=True):
    """As at a real launch, sizes of 1 become constants, and multiples of 16 are marked."""
    options = {key: value for key, value in settings.items() if key.startswith("num_")}
    names, settings = kernel.arg_names, settings | dict.fromkeys(ones, 1)
    constants = {key: value for key, value in settings.items() if key in names}
    signature = {name: "constexpr" if name in constants else TYPES[name] for name in names}
    marked = [k for k, name in enumerate(names) if aligned and name not in constants]
    hints = {(k,): [["tt.divisibility", 16]] for k in marked}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    binary = triton.compile(ASTSource(kernel, signature, constants, hints), target, options)
    ptx = binary.asm["ptx"]
    report = {
        "kernel": kernel.__name__,
        "settings": constants,
        "shared": binary.metadata.shared,
        "cubin": len(binary.asm["cubin"]),
        "tensor_cores": "mma" in ptx and "tf32" in ptx,
        "atomics": "atom." in ptx,
    }
    print(json.dumps(report), flush=True)


build(gpu._prepare, gpu.PREPARE)
launches = {gpu.Launch.for_shape(n, d) for n in (1, 256, 257, 10**6) for d in range(1, 300)}
for launch in launches:
    if launch.parts:
        build(gpu._gram_parts, {k: launch.settings(True)[k] for k in ("BLOCK", "STEP", "PARTS")})
    for want_gradient in (True, False):
        build(gpu._fused_pass, launch.settings(want_gradient))
for ones in ((), ("n", "d", "count")):
    build(gpu._prepare, gpu.PREPARE, ones, aligned=False)
    build(gpu._fused_pass, gpu.Launch.for_shape(1, 1).settings(True), ones, aligned=False)

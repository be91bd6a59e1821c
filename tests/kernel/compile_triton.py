"""Compile every launch for one architecture, with no GPU, and print a line of JSON for each.

The launches are those that `mmd2` makes: we run it on empty tensors, and compile each kernel that
it starts as Triton would, for the types and alignments of its real arguments.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from wmmd.kernel import gpu, gpu_inputs

TARGET = GPUTarget("cuda", int(sys.argv[1]), 32)
BACKEND = make_backend(TARGET)
built = set()


def resources(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
    return {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")}


def build(kernel, *arguments, grid, warmup, **settings):
    bind = create_function_from_signature(kernel.signature, kernel.params, BACKEND)
    bound, kinds, options = bind(*arguments, **settings)
    key = kernel.__name__, str(kinds), str(options)
    if key in built:
        return
    built.add(key)
    options, *source = kernel._pack_args(BACKEND, settings, bound, kinds, options)
    binary = triton.compile(ASTSource(kernel, *source), TARGET, options.__dict__)
    ptx = binary.asm["ptx"]
    report = {
        "kernel": kernel.__name__,
        "settings": settings,
        "shared": binary.metadata.shared,
        "tensor_memory": getattr(binary.metadata, "tmem_size", 0) or 0,
        "tensor_cores": "mma" in ptx,
        "atomics": "atom." in ptx,
        "float64_tiles": bool(re.search(r"tensor<\d+x\d+xf64", binary.asm["ttgir"])),
        **resources(binary.asm["cubin"]),
    }
    print(json.dumps(report), flush=True)


triton.JITFunction.run = build
labels = torch.empty(1, 1, dtype=torch.int64)
for strata in (None, labels):
    for weights in (None, labels.float(), labels.double()):
        pairs, _ = gpu_inputs.triton_pair_up(labels, weights, strata)
for n in (1, 256, 257, 16384):
    for d in (1, 5, 17, 33, 65, 128, 129, 2048):
        for bandwidths, want_gradient in ((1, True), (1, False), (3, True), (3, False)):
            sigma = torch.empty(1, bandwidths, dtype=torch.float64)
            gpu.launch_pass(torch.empty(1, n, d), pairs, sigma, want_gradient)

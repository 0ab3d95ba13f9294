"""Lower the MI300 kernels to HIP source. compiler.py runs this as a process of its own.

python -m nvfp4_linear.backends.mi300.lower DTYPE OUT.json
"""

import json
import re
import sys
from pathlib import Path

import tilelang
from tilelang import tvm
from tvm.tirx import PrimFunc

from nvfp4_linear.backends.mi300 import kernel, quantizer
from nvfp4_linear.backends.mi300.tiling import ARCH, QUANTIZER, tilings_of

_HEADERS = [Path(__file__).with_name(name) for name in ("dialect.cuh", "kernel.cuh")]

# The barriers and the bounds are all explicit here.
_PASS_CONFIGS = {
    tilelang.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True,
    tilelang.PassConfigKey.TL_DISABLE_SAFE_MEMORY_ACCESS: True,
}


def hip_source(function: PrimFunc) -> str:
    """A source that includes nothing, and is the same for either chip."""
    target = tvm.target.Target({"kind": "hip", "mcpu": ARCH})
    with tvm.transform.PassContext(opt_level=3, config=_PASS_CONFIGS), target:
        generated = tilelang.lower(function, target=target).kernel_source
    headers = "\n".join(header.read_text() for header in _HEADERS)
    return headers + re.sub(r"^#include .*\n", "", generated, flags=re.MULTILINE)


def main(dtype: str, output: str) -> None:
    programs = {QUANTIZER: quantizer.program(dtype)}
    programs |= {str(tiling): kernel.program(tiling, dtype) for tiling in tilings_of("auto")}
    sources = {name: hip_source(program) for name, program in programs.items()}
    Path(output).write_text(json.dumps(sources))


if __name__ == "__main__":
    main(*sys.argv[1:])

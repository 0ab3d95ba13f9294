"""Run a family's generated CUDA on the CPU, lane by lane, behind the family's own host code."""

import ctypes
import re
import subprocess
from importlib import import_module
from pathlib import Path

import torch

from nvfp4_linear.backends.cuda import fp8, launch
from nvfp4_linear.backends.cuda.family import kernel_spec
from tests.nvfp4_linear.backends.cuda.machine_code import compile_all

ARCH = "sm_89"
_GXX = ("g++", "-std=c++20", "-O2", "-mf16c", "-shared", "-fPIC", "-w", "-fno-strict-aliasing")
_OWN_GLOBALS = ("-Wl,-Bsymbolic", "-fno-gnu-unique")
_HEADER = Path(__file__).with_suffix(".h")


class Kernel:
    """Takes the program's arguments, as a kernel that TileLang has loaded does."""

    def __init__(self, module, form, dtype, folder, arch=ARCH, headers=()):
        [code] = compile_all([kernel_spec(module, arch, dtype, *form)])
        program = import_module(f"nvfp4_linear.backends.{module}").program
        self.function = program(*form, str(dtype).removeprefix("torch."), arch)

        source = code.library.with_suffix(".cu").read_text()
        pattern = r"__launch_bounds__\((\d+), \d\) (\w+)\((.*)\) \{"
        signature = re.search(pattern, source)
        threads, name, parameters = signature.groups()
        self.names = [parameter.split()[-1] for parameter in parameters.split(",")]
        kernel = re.sub(
            r"extern __shared__ \S+ (\w+) (\w+)\[\];",
            r"\1 *\2 = (\1 *)shared;",
            source[signature.start() :],
        )
        library = folder / code.library.name
        includes = [f"-include{header}" for header in (_HEADER, *headers)]
        subprocess.run(
            [*_GXX, *_OWN_GLOBALS, *includes, "-xc++", "-", "-o", library],
            input=f"""void {kernel}
            extern "C" int run(int block, {parameters}) {{
              blockIdx.x = block;
              return cpu::run_block({threads}, [&] {{ {name}({", ".join(self.names)}); }});
            }}""",
            text=True,
            check=True,
        )
        self.library = ctypes.CDLL(library)

    def __call__(self, *arguments, blocks=None):
        values = {}
        self.library.forget()
        for parameter, argument in zip(self.function.params, arguments, strict=True):
            if not torch.is_tensor(argument):
                values[parameter.name] = argument
                continue
            buffer = self.function.buffer_map[parameter]
            for extent, size in zip(buffer.shape, argument.shape, strict=True):
                assert values.setdefault(str(extent), size) == size
            values[buffer.name] = ctypes.c_void_p(argument.data_ptr())
            self.library.announce(values[buffer.name], ctypes.c_long(argument.nbytes))
        if not (blocks := blocks or values.get("workers")):
            blocks = -(-(values["items"] << values["lanes_log2"]) // fp8.THREADS)
        for block in range(blocks):
            assert self.library.run(block, *map(values.get, self.names)), "it hung, or strayed"


def load_on_cpu(family, tiling, dtype, folder, monkeypatch):
    """The family's `Kernels`, with one tiling. Memory that they allocate starts as NaN."""

    def empty(shape, dtype):
        memory = torch.empty(shape, dtype=dtype)
        return memory.view(torch.uint8).fill_(0xFF).view(dtype)

    def absent(_, dtype, *shape):
        return torch.empty((0, *shape), dtype=dtype)

    programs = (family.module, tiling), *family.helpers[:1]  # the quantizer that has no norm
    loaded = [Kernel(module, form, dtype, folder) for module, *form in programs]
    monkeypatch.setattr(launch, "load_kernels", lambda _: loaded)
    monkeypatch.setattr(launch.Kernels, "absent", absent)
    for module in launch, fp8:
        monkeypatch.setattr(module, "empty", empty)
    return family.kernels([], [tiling], torch.device("cpu"), dtype)

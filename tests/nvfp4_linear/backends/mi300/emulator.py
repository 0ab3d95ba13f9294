"""A HIP runtime whose device is tinygrad's instruction emulator, which runs real machine code.

That emulator is written for gfx950, and is in tinygrad's repository but not in its package. This
was written against commit a9069c177a.
"""

import ctypes
import re
import struct
import subprocess
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import pytest

from nvfp4_linear.backends.mi300 import compiler, hip

_LDS_GRANULE, _LDS_SIZE_SHIFT = 512, 15  # of COMPUTE_PGM_RSRC2
_ONLY_KERNARG_POINTER = 0b1000  # of a kernel descriptor's enabled user SGPRs


class Loaded(NamedTuple):
    code: ctypes.Array
    rsrc2: int
    parameters: list[tuple[int, int]]  # each one's offset and size, from the code object's notes


class Emulator:
    def __init__(self, checkout: Path, patch: pytest.MonkeyPatch) -> None:
        self._llvm = Path(compiler.find_clang()).resolve().parent
        self._kernels: list[Loaded] = []
        patch.setenv("CC", str(self._llvm / "clang"))  # it compiles each instruction for the CPU
        patch.syspath_prepend(checkout)
        from test.mockgpu.amd import emu

        self._run = emu.run_asm
        _make_gfx942(emu, patch)
        patch.setattr(hip, "runtime", lambda: self)
        patch.setattr(hip, "stream_on", lambda device: nullcontext(0))
        patch.setattr(hip, "compute_units", lambda device: 8)

    def hipModuleLoad(self, module, path):
        from tinygrad.runtime.support.elf import elf_loader

        sections = {s.name: s.content for s in elf_loader(Path(path.decode()).read_bytes())[1]}
        lds_bytes, rsrc2, user_sgprs = struct.unpack_from("<I48xIB", sections[".rodata"])
        assert user_sgprs & 0x7F == _ONLY_KERNARG_POINTER
        rsrc2 |= -(-lds_bytes // _LDS_GRANULE) << _LDS_SIZE_SHIFT
        notes = subprocess.check_output([self._llvm / "llvm-readelf", "--notes", path], text=True)
        found = re.findall(
            r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(?!hidden)\w", notes
        )
        code = ctypes.create_string_buffer(bytes(sections[".text"]))
        self._kernels.append(Loaded(code, rsrc2, [(int(at), int(size)) for at, size in found]))
        module._obj.value = len(self._kernels)

    def hipModuleGetFunction(self, function, module, name):
        function._obj.value = module.value

    def hipModuleLaunchKernel(self, function, *rest):
        code, rsrc2, parameters = self._kernels[function.value - 1]
        *shape, _lds_bytes, _stream, addresses, _extra = rest
        kernarg = ctypes.create_string_buffer(1024)
        for (offset, size), address in zip(parameters, addresses, strict=True):
            ctypes.memmove(ctypes.byref(kernarg, offset), address, size)
        code_at, kernarg_at = map(ctypes.addressof, (code, kernarg))
        return self._run(code_at, len(code), *shape, kernarg_at, rsrc2, arch="cdna")


def _make_gfx942(emu, patch: pytest.MonkeyPatch) -> None:
    """Give it gfx942's FP8, keep subnormals as our kernels ask, and mend its 16-bit operands."""
    from tinygrad import dtypes
    from tinygrad.uop.ops import UOp

    def from_fnuz(word):
        byte = word.cast(dtypes.uint32) & 0xFF
        size = byte & 0x7F
        normal = ((size << 20) + (119 << 23)).bitcast(dtypes.float32)
        value = (size < 8).where(size.cast(dtypes.float32) * 2.0**-10, normal)
        signed = (byte > 0x80).where(-value, value)
        return byte.eq(0x80).where(UOp.const(float("nan"), dtypes.float32), signed)

    def to_fnuz(value):
        """For sizes up to 240. Adding 2^13 rounds a subnormal to its last place, 2^-10."""
        bits = value.bitcast(dtypes.uint32)
        size = bits & 0x7FFFFFFF
        normal = ((size + 0x7FFFF + ((size >> 20) & 1)) >> 20) - (119 << 3)
        subnormal = (size.bitcast(dtypes.float32) + 2.0**13).bitcast(dtypes.uint32) & 0xF
        byte = (size < (120 << 23)).where(subnormal, normal)
        signed = byte.eq(0).where(byte, byte | (bits >> 24) & 0x80)
        return (size >= 0x7F800000).where(UOp.const(0x80, dtypes.uint32), signed).cast(dtypes.uint8)

    def with_whole_registers(inst, context):
        """It would take registers from v128 on for the high halves of others, as on RDNA."""
        inst.canonical_op_bits.update({k: max(b, 32) for k, b in inst.canonical_op_bits.items()})
        return emu._compile_vop12(inst, context)

    patch.setitem(emu._FUNCS, "fp8_to_f32", from_fnuz)
    patch.setitem(emu._FUNCS, "f32_to_fp8", to_fnuz)
    patch.setattr(emu, "_MXCSRContext", nullcontext)
    for kind in emu.irc.VOP1, emu.irc.VOP2:
        patch.setitem(emu._INST_HANDLERS, kind, with_whole_registers)

"""The GPU's machine code in an entry of the kernel cache."""

from pathlib import Path

from nvfp4_linear.errors import CompileError

_ELF = b"\x7fELF"
_MACHINE = slice(18, 20)  # of an ELF header
_CUDA = (190).to_bytes(2, "little")
_LENGTH_BYTES = 8


def device_code(library: Path) -> tuple[str, bytes]:
    """A file's name and contents. TileLang embeds a cubin in a host library, after its length."""
    data = library.read_bytes()
    if library.suffix == ".hsaco":
        return library.name, data
    start = 0
    while (start := data.find(_ELF, start + 1)) >= _LENGTH_BYTES:
        length = int.from_bytes(data[start - _LENGTH_BYTES : start], "little")
        cubin = data[start : start + length]
        if len(cubin) == length and cubin[_MACHINE] == _CUDA:
            return f"{library.stem}.cubin", cubin
    raise CompileError(
        f"{library} holds no cubin where TileLang is known to put it. Install the TileLang that "
        "vLLM pins."
    )

"""Prints the PTX of copy.cu, as the NVRTC library that is named compiles it."""

import ctypes
import sys
from pathlib import Path


def main(library: str) -> None:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def text(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    source = Path(__file__).with_name("copy.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"copy.cu", 0, None, None)
    options = (ctypes.c_char_p * 1)(b"--gpu-architecture=compute_75")
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(text("ProgramLog"))
    print(text("PTX"), end="")


if __name__ == "__main__":
    main(sys.argv[1])

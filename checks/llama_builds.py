"""The two builds of llama.cpp that serve as references, and our programs that call them.

conda-forge's build 9222 is ready-made and fast. What it cannot run goes to a newer one, built here from source.
"""

import functools
import os
import sys
from pathlib import Path

from sources import llama_source
from tools import CACHE, LLAMA, partial, run

LEFT_OUT = [
    *(f"-DGGML_{part}=OFF" for part in ["NATIVE", "OPENMP", "CCACHE", "LLAMAFILE"]),
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ["COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP"]),
]


def newer_libraries() -> Path:
    """Only the library, for the CPU. It runs only small models, so it is not optimised, which would take long."""
    source = llama_source()
    build = CACHE / f"build-{source.name}"
    if not (build / "bin" / "libllama.so").exists():
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        run("cmake", "-S", source, "-B", build, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=None", *LEFT_OUT, env=path)
        run("cmake", "--build", build, "--target", "llama", "--parallel", os.cpu_count(), env=path)
    return build / "bin"


@functools.cache
def llama_program(name: str, *, newer: bool = False) -> Path:
    """Builds one of the C++ programs in this folder."""
    if newer:
        libraries, headers = newer_libraries(), [llama_source() / "include", llama_source() / "ggml" / "include"]
    else:
        libraries, headers = LLAMA / "lib", [LLAMA / "include"]
    source, program = Path(__file__).with_name(f"{name}.cpp"), CACHE / (f"{name}-newer" if newer else name)
    link = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-lggml-base"]
    run("c++", source, *(f"-I{folder}" for folder in headers), *link, "-o", partial(program))
    return partial(program).replace(program)

"""Builds the kernels once per instruction set and precision. The rest is in pyproject.toml.

TENSORAE_BUILD_VARIANTS=portable,avx2 builds only those; TENSORAE_OPENMP=0 builds without OpenMP.
TENSORAE_BUILD=test optimises only the variants that this CPU runs; TENSORAE_BUILD=sanitize builds
only the fastest of those, with AddressSanitizer and UBSan; TENSORAE_BUILD=quick optimises nothing.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

CORE = Path("tensorae/_core")
GENERATED = Path("build/generated")

# No -ffast-math: it would change arithmetic for the whole process.
FLAGS = [
    "-O3",
    "-g0",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-Wno-psabi",
]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX2 = ["-mavx2", "-mfma"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
VNNI = [*AVX512, "-mavx512vnni"]
# name: (bytes in a vector, flags, precisions)
VARIANTS = {
    "wide": (64, [], (32, 64)),  # for tests: the AVX-512 layout, from generic primitives
    "portable": (16, [], (32, 64)),
    "avx2": (32, AVX2, (32, 64)),
    "avx512": (64, AVX512, (32, 64)),
    "avx512vnni": (64, VNNI, (32,)),
    "avx512bf16": (64, [*VNNI, "-mavx512bf16"], (32,)),
}
DIRECTIVES = {
    "language_level": 3,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "initializedcheck": False,
    "auto_pickle": False,
}


def kernel_extensions() -> Iterator[Extension]:
    """Each includes the one translation of the kernels, under a module name of its own."""
    depends = [str(path) for path in (*CORE.glob("*.h"), *CORE.glob("*.pxi"))]
    for name in os.environ.get("TENSORAE_BUILD_VARIANTS", ",".join(list(VARIANTS)[1:])).split(","):
        vector_bytes, flags, precisions = VARIANTS[name]
        for bits in precisions:
            module = f"{name}_float{bits}"
            text = f'#define PyInit_kernels PyInit_{module}\n#include "kernels.c"\n'
            yield Extension(
                f"tensorae._core.{module}",
                [generated(f"{module}.c", text)],
                include_dirs=[str(CORE)],
                depends=depends,
                define_macros=[("VECTOR_BYTES", str(vector_bytes)), ("REAL_BYTES", str(bits // 8))],
                extra_compile_args=FLAGS + flags,
            )


def generated(name: str, text: str) -> str:
    path = GENERATED / name
    if not path.exists():
        GENERATED.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return str(path)


def insist_on_inlining(path: Path) -> None:
    """Our `inline` functions must be copied into each caller, so that constant arguments fold away.

    Redefining CYTHON_INLINE would also hit Cython's own functions, some of which are recursive.
    """
    ours = r"^static CYTHON_INLINE (?=[^(\n]*__pyx_f_)"
    text, n_found = re.subn(ours, "PRIMITIVE ", path.read_text(), flags=re.MULTILINE)
    if n_found:
        path.write_text(text)


class BuildKernels(build_ext):
    """Translates the Cython only when building, and leaves out what the compiler cannot target."""

    def run(self) -> None:
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)
        super().run()

    def build_extensions(self) -> None:
        cpu, *kernels = [e for e in self.extensions if self.targets(e.extra_compile_args)]
        compile_flags, link_flags = self.openmp_flags()
        if (purpose := os.environ.get("TENSORAE_BUILD")) == "test":
            for extension in kernels:
                if not self.runs_here(extension.extra_compile_args):
                    extension.extra_compile_args.append("-O0")
                elif ".wide_" in extension.name:  # it is never shipped, and slow to optimise
                    extension.extra_compile_args.append("-O1")
        elif purpose == "quick":
            compile_flags = [*compile_flags, "-O0"]
        elif purpose == "sanitize":
            runnable = [e for e in kernels if self.runs_here(e.extra_compile_args)]
            kernels = list(
                {e.name[-2:]: e for e in runnable}.values()
            )  # the last of each precision
            compile_flags = [*compile_flags, *SANITIZERS, "-Og", "-g1", "-fno-wrapv"]
            link_flags = [*link_flags, *SANITIZERS]

        source = generated("kernels.pyx", 'include "kernels.pxi"\n')
        settings = {"include_path": [str(CORE)], "compiler_directives": DIRECTIVES}
        (translation,) = cythonize(Extension("tensorae._core.kernels", [source]), **settings)
        insist_on_inlining(Path(translation.sources[0]))
        cpu.sources = cythonize(cpu, build_dir=str(GENERATED), **settings)[0].sources
        self.extensions = [*kernels, cpu]
        for extension in self.extensions:
            extension.extra_compile_args += compile_flags
            extension.extra_link_args += link_flags
        super().build_extensions()

    def runs_here(self, flags: list[str]) -> bool:
        sets = [flag[2:].upper() for flag in flags if flag.startswith(("-mavx", "-mfma"))]
        command = [*self.compiler.compiler, "-march=native", "-dM", "-E", "-"]
        macros = subprocess.run(command, input="", capture_output=True, text=True).stdout
        return all(f"__{name}__" in macros for name in sets)

    def targets(self, flags: list[str]) -> bool:
        if not any(flag.startswith("-m") for flag in flags):
            return True
        return self.builds("#include <immintrin.h>\n__m256 v;", flags, [])

    def openmp_flags(self) -> tuple[list[str], list[str]]:
        if os.environ.get("TENSORAE_OPENMP") != "0":
            program = "#include <omp.h>\nint count(void) { return omp_get_max_threads(); }"
            for flags in (["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"]):
                if self.builds(program, *flags):
                    return flags
        self.warn("building without OpenMP: tensorae will use one thread")
        return [], []

    def builds(self, program: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(program + "\n")
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_shared_object(
                    objects, "probe", folder, extra_postargs=link_flags
                )
            except (CompileError, LinkError, subprocess.CalledProcessError):
                return False
        return True


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension("tensorae._core.cpu", [str(CORE / "cpu.pyx")]),
            *kernel_extensions(),
        ],
        cmdclass={"build_ext": BuildKernels},
    )

"""What pyproject.toml cannot say: where the presets are, and how the C kernels are built."""

import sys
import sysconfig
import zlib
from contextlib import suppress
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError

SOURCES = sorted(Path("hydra_optim/kernels/csrc").glob("*.[ch]"))
DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in SOURCES))

FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-ffp-contract=off",  # The same result with and without fused multiply-add.
    "-fno-math-errno",  # This and the next let loops use vectors, and change no result.
    "-fno-trapping-math",
    "-fno-wrapv",  # Python's own flags have -fwrapv, which turns vector loads into gathers.
    "-fopenmp-simd",
]

# torch brings its own OpenMP runtime to macOS. Homebrew's would be a second, and abort the process.
OPENMP = sys.platform != "darwin"
# The source needs GNU C, and Python builds with Microsoft's compiler on Windows.
BUILDS = sys.platform != "win32"
# A free-threaded Python has no stable ABI, and setuptools refuses to name one for it.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernels(build_ext):
    """With OpenMP if the platform and the compiler allow it."""

    def get_ext_filename(self, fullname):
        """The one name that kernels/cpu.py looks for, whichever Python this is."""
        return f"{Path(*fullname.split('.'))}.abi3.so"

    def build_extension(self, ext):
        self.force = True  # A library left in build/ may be newer than the source, yet not of it.
        if OPENMP:
            ext.extra_compile_args, ext.extra_link_args = [*FLAGS, "-fopenmp"], ["-fopenmp"]
            with suppress(CCompilerError):
                super().build_extension(ext)
                return
        ext.extra_compile_args, ext.extra_link_args = FLAGS, []
        super().build_extension(ext)


# A plain library for ctypes, so building it needs the headers of neither Python nor torch.
kernels = Extension(
    "hydra_optim.kernels.csrc.passes",
    sources=[path.as_posix() for path in SOURCES if path.suffix == ".c"],
    define_macros=[("SOURCE_DIGEST", f"{DIGEST}u")],
    libraries=["m"],
    optional=True,
)

# hydra_optim/conf is a link to conf/, which zip files and Windows do not keep. So go to conf/.
code = find_namespace_packages(
    include=["hydra_optim", "hydra_optim.*", "hydra_plugins", "hydra_plugins.*"],
    exclude=["hydra_optim.conf", "hydra_optim.conf.*"],
)
presets = [f"hydra_optim.{name}" for name in find_namespace_packages(include=["conf", "conf.*"])]

setup(
    packages=code + presets,
    package_dir={"hydra_optim.conf": "conf"},
    ext_modules=[kernels] if BUILDS else [],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)

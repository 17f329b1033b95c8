"""Compile diskreplay/kernels in place, if it has changed. Hatch does that through `KernelHook`.

DISKREPLAY_CHECKED=1 makes a build with AddressSanitizer, in which a kernel also stops the process
if it touches a record that is out of bounds or not loaded. tools/checked runs tests on one.
"""

import os
import runpy
import shutil
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IS_CHECKED = bool(os.environ.get("DISKREPLAY_CHECKED"))
DIRECTIVES = {
    "language_level": 3,
    "infer_types": True,
    "cdivision": True,
    "cpow": True,
    "auto_pickle": False,
    "binding": False,
}
# Fused multiply-adds would round sums differently from one CPU to the next.
FLAGS = ["-O2", "-ftree-vectorize", "-ffp-contract=off", "-g0", "-pthread", "-w"]
CHECKED_FLAGS = ["-O1", "-g", "-fsanitize=address", "-DDISKREPLAY_CHECKED"]


def build():
    """Returns the files that a wheel needs besides the sources."""
    kernels = runpy.run_path(str(ROOT / "diskreplay/kernels/__init__.py"))
    stamp, digest = kernels["STAMP"], kernels["sources_digest"]()
    sources = sorted(kernels["FOLDER"].glob("[a-z]*.py"))
    built = [file.with_suffix(sysconfig.get_config_var("EXT_SUFFIX")) for file in sources]
    if not (stamp.exists() and stamp.read_text() == digest and all(map(Path.exists, built))):
        stamp.unlink(missing_ok=True)
        _require_compiler()
        _compile(sources)
        stamp.write_text(digest)
    return [stamp, *built]


def _require_compiler():
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    if not (shutil.which(compiler) and has_headers):
        missing = f"the C compiler {compiler!r}" if has_headers else "Python's C headers"
        sys.exit(
            f"Installing diskreplay from source needs {missing}, which could not be found. On "
            "Debian or Ubuntu, run `apt install gcc python3-dev`; on macOS, `xcode-select "
            "--install`. A wheel of diskreplay needs no compiler."
        )


def _compile(sources):
    import numpy
    from Cython.Build import cythonize
    from setuptools import Distribution, Extension

    os.chdir(ROOT)
    flags, cores = FLAGS + CHECKED_FLAGS * IS_CHECKED, min(os.cpu_count() or 1, 4)
    extensions = [
        Extension(
            f"diskreplay.kernels.{file.stem}",
            [str(file.relative_to(ROOT))],
            include_dirs=[numpy.get_include(), str(file.parent)],
            define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
            depends=list(map(str, file.parent.glob("*.h"))),
            extra_compile_args=flags,
            extra_link_args=flags,
        )
        for file in sources
    ]
    work = f"build/{sys.implementation.cache_tag}"
    modules = cythonize(extensions, build_dir=work, compiler_directives=DIRECTIVES, quiet=True)
    command = Distribution({"ext_modules": modules, "packages": []}).get_command_obj("build_ext")
    command.inplace, command.parallel = True, cores
    command.build_temp = command.build_lib = work
    command.ensure_finalized()
    command.run()


if __name__ == "__main__":
    build()
else:  # Hatch has loaded this file.
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class KernelHook(BuildHookInterface):
        def initialize(self, version, build_data):
            build_data["artifacts"] += [f"/{file.relative_to(ROOT)}" for file in build()]
            build_data.update(infer_tag=True, pure_python=False)

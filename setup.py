"""Launches CMake, which owns the sources and the flags, or else marks the build as pure Python."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

PURE = sys.platform != "linux" or os.environ.get("FASTMOVE_PURE", "").strip() == "1"


class MarkingBuild(build_py):
    """fastmove/transfer/extension.py looks for the mark."""

    def run(self) -> None:
        super().run()
        mark = Path("." if self.editable_mode else self.build_lib, "fastmove/transfer/PURE")
        if PURE:
            mark.write_text("This build of fastmove has no extension.\n")
        else:
            mark.unlink(missing_ok=True)


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        import pybind11

        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        configure = [
            *("cmake", "-S", str(Path(__file__).parent), "-B", self.build_temp, "-G", "Ninja"),
            # Each isolated build has its own Ninja, so an earlier build's path may be gone.
            "-UCMAKE_MAKE_PROGRAM",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DPYBIND11_INCLUDE_DIR={pybind11.get_include()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[] if PURE else [Extension("fastmove._core", [])],
    setup_requires=[] if PURE else ["pybind11>=3.0", "cmake>=3.18", "ninja"],
    cmdclass={"build_ext": CMakeBuild, "build_py": MarkingBuild},
)

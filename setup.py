from glob import glob

import numpy
from setuptools import Extension, find_packages, setup

setup(
    # The C headers are installed as a package, from outside the Python tree.
    packages=[*find_packages(include=["polyopt*"]), "polyopt.include"],
    package_dir={"polyopt": "polyopt", "polyopt.include": "csrc/include"},
    cffi_modules=["csrc/abi.py:ffi"],
    ext_modules=[
        Extension(
            "polyopt._dispatch",
            sorted(glob("csrc/*.c")),
            depends=["csrc/dispatch.h", "csrc/include/call.h"],
            include_dirs=["csrc/include", numpy.get_include()],
            extra_compile_args=["-fno-plt"],  # the call path is mostly calls into the interpreter
        )
    ],
)

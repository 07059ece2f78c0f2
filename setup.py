"""Builds the optional compiled pump. Everything else about the package is in pyproject.toml."""

import os
import sysconfig

from setuptools import Extension, setup

# A free-threaded Python has no stable ABI, so it gets the pump's Python twin.
is_wanted = os.environ.get("RAWPROXY_NO_EXTENSIONS", "0") in ("", "0")
if is_wanted and not sysconfig.get_config_var("Py_GIL_DISABLED"):
    # With `optional`, the installation succeeds where there is no compiler.
    pump = Extension("rawproxy.pump.compiled", ["rawproxy/pump/compiled.c"], py_limited_api=True, optional=True)
    setup(ext_modules=[pump], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup()

"""Give each test run a private compile cache instead of the user's, unless POLYOPT_CACHE_DIR is set."""

import os
import tempfile


def pytest_configure(config):
    os.environ["POLYOPT_DEBUG"] = "1"  # an internal error fails the test instead of giving slower code
    if "POLYOPT_CACHE_DIR" not in os.environ:  # xdist workers and subprocesses inherit it
        cache_directory = tempfile.TemporaryDirectory(prefix="polyopt-tests-")
        os.environ["POLYOPT_CACHE_DIR"] = cache_directory.name
        config.add_cleanup(cache_directory.cleanup)

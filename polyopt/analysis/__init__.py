"""Analyses of the IR: value ranges, reductions, access patterns, parallelism and cost."""

from polyopt.support.isl_import import import_islpy

import_islpy()

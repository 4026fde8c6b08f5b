"""Symbolic values for Python objects, and the builder that emits their IR."""

from polyopt.support.isl_import import import_islpy

import_islpy()

"""Reports on a program or kernel: text, tables, plots and profiles."""

from polyopt.support.isl_import import import_islpy

import_islpy()

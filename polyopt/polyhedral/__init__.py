"""The polyhedral model: scops, dependences, schedule trees and the legality check."""

from polyopt.support.isl_import import import_islpy

import_islpy()

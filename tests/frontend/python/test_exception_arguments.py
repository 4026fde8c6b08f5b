"""A raised exception has the interpreter's arguments."""

import numpy as np
import pytest

import polyopt


class RangeError(ValueError):
    def __init__(self, index, *, limit):
        super().__init__(f"{index!r} exceeds {limit!r}")
        self.index = index


TEMPLATE = "bad {} of {size}"
STATEMENTS = [
    'raise KeyError(f"bad {i}")',
    'raise ValueError(f"{a[i]!r} {a[i]!s:>9} {a[i]:.{i}f} {i=} {float(a[i])!r} {{x}} {name!r:{i + 9}}")',
    'raise ValueError(f"{a.shape} {a.dtype} {a.dtype!r} {[i, None, name]} {a[i] > 1!r} {i > 1} {(a[i],)}")',
    'raise ValueError(f"{a[i] * 1j!r} {complex(i, 2)} {np.uint64(i) - np.uint64(2)!r} {np.float32(a[i] / 7)!r}")',
    'raise ValueError("%d: %5.2f %s %%" % (i, a[i], name), "%x" % i)',
    'raise ValueError("{0:03d} {value!r}".format(i, value=a[i]) + str(i) + repr(a[i]), TEMPLATE.format(i, size=3))',
    "raise KeyError(i, a[i], (i + 1, 2.5), '', b'x', format(i, 'b'))",
    "raise ValueError('')",
    "raise ValueError",
    "raise RangeError(i, limit=a[i - 1])",
    "assert a[i] < 0, a[i]",
    "assert a[i] < 0, '{} {braces}'",
]
INTERPRETED = ['raise ValueError(f"{a[i:]}")', "raise ValueError(*(i, 2)) from None", "raise ValueError(str(a[i:]))"]


@pytest.mark.parametrize("statement", STATEMENTS + INTERPRETED)
def test_arguments_match_the_interpreter(statement):
    source = f"""
import numpy as np
from {__name__} import TEMPLATE, RangeError

def check_range(a, name):
    for i in range(len(a)):
        if a[i] > 5:
            {statement}
"""
    kernel = polyopt.from_source(source, allow_python=statement in INTERPRETED)
    errors = []
    for func in (kernel.py_func, kernel):
        with pytest.raises((KeyError, ValueError, AssertionError)) as caught:
            func(np.arange(9.0), "it's")
        errors.append((caught.type, repr(caught.value.args), vars(caught.value)))
    assert errors[1] == errors[0]

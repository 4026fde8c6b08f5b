"""Fingerprint the behavior of a code object, independent of its source location."""

from types import CodeType


def get_code_fingerprint(code: CodeType) -> tuple[object, ...]:
    """Return a value that is equal for equivalent `code` objects, and has the same `repr` in every process."""
    return (
        code.co_code,
        code.co_exceptiontable,
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        tuple(map(_get_constant_fingerprint, code.co_consts)),
    )


def _get_constant_fingerprint(value: object) -> object:
    match value:
        case CodeType():
            return get_code_fingerprint(value)
        case frozenset():
            return sorted(map(repr, value))
    return repr(value)

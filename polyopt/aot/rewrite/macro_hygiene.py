"""Prevent name collisions between generated code and the user's file, which share a translation unit."""

import re
from collections.abc import Iterable, Sequence

from polyopt.emit.c.prelude import get_definition
from polyopt.frontend.c import GENERATED_TITLE
from polyopt.frontend.c.environment import is_contraction_disabled
from polyopt.frontend.c.parse.lexer import iter_outermost_tokens, split_tokens
from polyopt.frontend.c.parse.preprocess import PreprocessedFile, preprocess_headers
from polyopt.frontend.c.parse.translation_unit import Declaration

_INCLUDE = re.compile(r"^#include <(?!omp).*>\n", re.MULTILINE)
_BOOLEANS = {"bool": "_Bool", "true": "1", "false": "0"}
_KEYWORDS = re.compile(
    "char|const|double|enum|extern|float|inline|int|long|short|(un)?signed|static|struct|typedef|union|void|volatile"
)
_PUSH_OPTIONS = "#ifndef __clang__\n#pragma GCC push_options\n#endif\n"
_POP_OPTIONS = "#ifdef __clang__\n#pragma STDC FP_CONTRACT {}\n#else\n#pragma GCC pop_options\n#endif\n"


def hide_macros(macros: Sequence[str], text: str) -> str:
    """Return `text` enclosed in directives that undefine `macros` and then restore them."""
    undefines = [f'#pragma push_macro("{name}")\n#undef {name}' for name in macros]
    return "\n".join([*undefines, text, *(f'#pragma pop_macro("{name}")' for name in macros)])


def isolate_generated_code(code: str, file: PreprocessedFile, strict: bool) -> str:
    """Hide the macros of `file` from `code`, and keep the headers of `code` from redefining names such as `y1`.

    If `strict` is set, also disable floating-point contraction within `code`.
    """
    booleans = "".join(f"#define {name} {value}\n" for name, value in _BOOLEANS.items())
    code = code.replace("#include <stdbool.h>\n", booleans)
    includes = "".join(dict.fromkeys(re.findall(_INCLUDE, code)))
    library, library_macros = preprocess_headers(includes)
    used, called = set(split_tokens(code)), set(re.findall(r"(\w+)\(", code))
    user_declarations = [declaration for declaration in file.unit.declarations if not declaration.is_system]
    included = _collect_names(declaration for declaration in file.unit.declarations if declaration.is_system)
    renamed = sorted(
        (_collect_file_scope_names(user_declarations) & _collect_file_scope_names(library.declarations))
        - included
        - called
    )
    referenced = used | _collect_names(library.declarations) | library_macros.keys()
    hidden_macros = {name for name, macro in file.macros.items() if not macro.is_system and name in referenced}
    hidden_macros |= {
        *_BOOLEANS,
        *renamed,
        *(_collect_names(user_declarations) & library_macros.keys() - file.macros.keys()),
    }
    for name in renamed:
        includes = f"#define {name} po_library_{name}\n{includes}#undef {name}\n"
    code = includes + re.sub(_INCLUDE, "", code)
    pop_options = _POP_OPTIONS.format("OFF" if is_contraction_disabled(file.unit) else "DEFAULT")
    code = f"{_PUSH_OPTIONS}{get_definition('no_contraction')}\n{code}{pop_options}" if strict else code
    code = f"#pragma GCC diagnostic push\n{code}#pragma GCC diagnostic pop"
    code = hide_macros(sorted(name for name in hidden_macros if not name.startswith(("_", "PO_"))), code)
    return f"{GENERATED_TITLE}\n{code}\n/* End of generated code. */\n"


def _collect_names(declarations: Iterable[Declaration]) -> set[str]:
    return {name for declaration in declarations for name in declaration.names}


def _collect_file_scope_names(declarations: Iterable[Declaration]) -> set[str]:
    tokens = (token for declaration in declarations for token in iter_outermost_tokens(declaration.tokens))
    return {token.text for token in tokens if token.kind == "name" and not _KEYWORDS.fullmatch(token.text)}

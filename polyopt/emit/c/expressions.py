"""Translate expressions to C, with the exact semantics that `ir.ops` defines for each operation."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from polyopt.analysis.expr_properties import find_evaluated_nodes
from polyopt.emit.c.compiler_workarounds import has_float_round_trip
from polyopt.emit.c.identifiers import IdentifierTable
from polyopt.emit.c.prelude import HelperLibrary, format_scalar_type, format_type_suffix
from polyopt.ir import BOOL, I32, I64, INT, ONE, U8, ZERO, Buffer, Const, Expr, Function, Load, Op, Type, Var
from polyopt.ir.effects import Symbol
from polyopt.ir.expansions import build_mul_overflow_test, find_exact_expansion
from polyopt.ir.ops import OPERATIONS, get_libm_name
from polyopt.ir.traversal import collect_loads, collect_nodes, collect_operands, collect_variables
from polyopt.support.unpatched_modules import math
from polyopt.target.cpu import Machine

CONDITIONAL, LOGICAL, BIT_OPERATION, RELATIONAL, ADDITIVE, MULTIPLICATIVE, UNARY, PRIMARY = range(8)
"""Precedence levels, lowest first. Operators between `CONDITIONAL` and `ADDITIVE` are parenthesized when mixed."""

_MAX_EXPRESSION_LENGTH = 160
ARITHMETIC = {
    "add": ("+", ADDITIVE),
    "sub": ("-", ADDITIVE),
    "mul": ("*", MULTIPLICATIVE),
    "div": ("/", MULTIPLICATIVE),
}
BITWISE = {"and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTEGER_SYNONYMS = {"minimum": "min", "maximum": "max", "fmin": "min", "fmax": "max"}
_UNSIGNED_SYNONYMS = {"floordiv": "truncdiv", "mod": "truncmod"}


class CExpression(NamedTuple):
    """The text of a C expression, and the precedence of its outermost operator."""

    text: str
    precedence: int = PRIMARY
    unsigned: CExpression | None = None
    """The unsigned value before the cast that ends wrapping arithmetic. The next wrapping operation reuses it."""
    lvalue_text: str = ""
    """For a boolean loaded from memory, the lvalue of its byte."""

    def to_operand(self, precedence: int) -> str:
        """Return the text, parenthesized if its precedence is lower than `precedence`."""
        return self.text if self.precedence >= precedence else f"({self.text})"


def format_call(function: str, *args: CExpression) -> CExpression:
    """Return a call of `function` with `args`."""
    return CExpression(f"{function}({', '.join(arg.text for arg in args)})")


def format_cast(ctype: str, value: CExpression) -> CExpression:
    """Return `value` cast to `ctype`."""
    return CExpression(f"({ctype}){value.to_operand(UNARY)}", UNARY)


def format_prefix(symbol: str, value: CExpression) -> CExpression:
    """Return the unary operator `symbol` applied to `value`."""
    return CExpression(symbol + value.to_operand(PRIMARY), UNARY)


def format_infix(a: CExpression, symbol: str, b: CExpression, precedence: int) -> CExpression:
    """Return the binary operator `symbol`, which has `precedence`, applied to `a` and `b`."""
    if precedence >= ADDITIVE:
        left, right = precedence, precedence + 1
    elif precedence == RELATIONAL:
        left = right = ADDITIVE
    elif precedence == LOGICAL:
        left = right = RELATIONAL
    else:
        left = right = MULTIPLICATIVE
    return CExpression(f"{a.to_operand(left)} {symbol} {b.to_operand(right)}", precedence)


def format_literal(value: float, type_: Type) -> CExpression:
    """Return `value` as a literal of `type_`. Small integers are `int`s, which C converts to the other operand type."""
    if type_.kind == "b":
        return CExpression("true" if value else "false")
    if value == -(2**63) and not type_.is_float:
        return CExpression("INT64_MIN")
    if math.copysign(1, value) < 0:
        return format_prefix("-", format_literal(-value, type_))
    if not type_.is_float:
        macro = "UINT64_C" if type_.kind == "u" else "INT64_C"
        return CExpression(str(value) if value < 2**31 else f"{macro}({value})")
    if math.isfinite(value):
        digits = str(type_.dtype.type(value))
        return CExpression(f"{digits}f" if type_.bits == 32 else digits)
    special = CExpression("NAN" if math.isnan(value) else "INFINITY")
    return special if type_.bits == 32 else format_cast("double", special)


def is_lazy_select(node: Expr) -> bool:
    """Return whether `node` is a `select` with a scalar condition, which evaluates only one arm."""
    return isinstance(node, Op) and node.name == "select" and not node.args[0].type.vector


def _is_cheap(node: Expr) -> bool:
    """Return whether `node` is more readable repeated than in a temporary. The C compiler merges the copies."""
    if not isinstance(node, Op):
        return True
    return node.type == INT and node.name in ("add", "sub", "mul", "neg", "lanes", "vector_registers")


class ExpressionPrinter:
    """Translates scalar expressions, and buffers the emitted lines of C."""

    portable = False
    """Whether the vector width comes from the C compiler's target instead of from `machine`."""

    def __init__(
        self, function: Function, machine: Machine, helpers: HelperLibrary | None, reserved: Iterable[str]
    ) -> None:
        self.function, self.machine = function, machine
        self.helpers = helpers or HelperLibrary()
        self.identifiers = IdentifierTable(reserved)
        self.used_symbols: set[Symbol] = set()
        self._lines: list[str] = []
        self._indent_level = 1
        self._math_functions = {
            (definition.name, definition.params[0].type): collect_operands(definition.body)[0]
            for definition in function.math_functions
        }
        buffers = [param for param in function.params if isinstance(param, Buffer)]
        punned = function.overlapping and len({buffer.type for buffer in buffers}) > 1
        self._punned = frozenset(buffers if punned else ())
        for param in (*function.params, *collect_variables(*(e for b in buffers for e in (*b.shape, *b.strides)))):
            self.identifiers[param]
        if self.portable:
            self.helpers.use_definition("warning_pragmas")

    @cached_property
    def needs_round_trip_workaround(self) -> bool:
        """Whether conversions from floats to integers must be protected from a GCC miscompilation."""
        return has_float_round_trip(self.function.body)

    def get_identifier(self, symbol: Symbol) -> str:
        """Hook: return the C identifier of the variable or buffer `symbol`."""
        return self.identifiers[symbol]

    def format_element(self, load: Load, subscripts: Sequence[CExpression]) -> str:
        """Hook: return the element that `load` accesses at `subscripts`, as an lvalue of its scalar type."""
        buffer = load.buffer
        offset: CExpression | None = None
        for index, subscript, stride in zip(load.index, subscripts, buffer.strides, strict=True):
            if index is not ZERO and stride is not ZERO:
                term = subscript if stride is ONE else self._format_scaled_index(index, subscript, stride)
                offset = format_infix(offset, "+", term, ADDITIVE) if offset else term
        offset, base = offset or CExpression("0"), self.use_symbol(buffer)
        if buffer not in self.function.unaligned and buffer not in self._punned:
            return f"{base}[{offset.text}]"
        memory_type = self.helpers.use_definition(
            f"po_{format_type_suffix(U8 if buffer.type == BOOL else buffer.type)}_memory"
        )
        if buffer in self.function.unaligned:
            return f"(*({memory_type} *)((char *){base} + {offset.to_operand(MULTIPLICATIVE)}))"
        return f"(({memory_type} *){base})[{offset.text}]"

    def _format_scaled_index(self, index: Expr, subscript: CExpression, stride: Expr) -> CExpression:
        if isinstance(index, Const) and isinstance(stride, Const):
            return format_literal(index.value * stride.value, INT)
        return format_infix(subscript, "*", self._translate_lazily(stride, {}), MULTIPLICATIVE)

    def emit_line(self, text: str) -> None:
        """Append `text` as a line at the current indentation."""
        self._lines.append("    " * self._indent_level + text)

    @contextmanager
    def emit_braces(self, header: str = "") -> Iterator[None]:
        """Emit `header`, and enclose the lines emitted in the `with` block in braces."""
        self.emit_line(f"{header} {{".lstrip())
        self._indent_level += 1
        yield
        self._indent_level -= 1
        self.emit_line("}")

    @contextmanager
    def capture_lines(self, indent_level: int | None = None) -> Iterator[list[str]]:
        """Redirect the lines emitted in the `with` block to a new list, at `indent_level` if given."""
        outer = self._lines, self._indent_level
        self._lines, self._indent_level = [], self._indent_level if indent_level is None else indent_level
        yield self._lines
        self._lines, self._indent_level = outer

    def use_symbol(self, symbol: Symbol) -> str:
        """Add `symbol` to `used_symbols`, and return its identifier."""
        self.used_symbols.add(symbol)
        return self.get_identifier(symbol)

    def format_type(self, type_: Type) -> str:
        """Return the C name of `type_`, and define it first if it is a vector type."""
        if not type_.vector:
            return format_scalar_type(type_)
        self.use_vector_bytes()
        return self.helpers.use_definition(f"po_{format_type_suffix(type_)}")

    def format_storage_type(self, type_: Type) -> str:
        """Return the C type of an element of `type_` in memory. Any nonzero byte is a true boolean, as in NumPy."""
        return self.format_type(U8 if type_ == BOOL else type_)

    def use_vector_bytes(self) -> str:
        """Define the macro for the vector width in bytes, and return its name."""
        if self.portable:
            return self.helpers.use_definition("PO_VECTOR_BYTES")
        return self.helpers.add_definition("PO_VECTOR_BYTES", f"#define PO_VECTOR_BYTES {self.machine.vector_bytes}")

    def format_expression(self, root: Expr) -> str:
        """Return the C text of `root`, after emitting temporaries for its common subexpressions."""
        return self.translate_expression(root).text

    def translate_expression(self, root: Expr) -> CExpression:
        """Return `root` with its precedence, after emitting temporaries for its common subexpressions."""
        return self._translate_dag(root, {}, self._emit_temporary)

    def _emit_temporary(self, ctype: str, name: str, value: CExpression) -> None:
        self.emit_line(f"const {ctype} {name} = {value.text};")

    def format_lvalue(self, target: Var | Load) -> str:
        """Return the C text of `target` as the left side of an assignment."""
        if isinstance(target, Var):
            return self.use_symbol(target)
        return self._translate_access(target, [self.translate_expression(index) for index in target.index]).text

    def _translate_lazily(self, root: Expr, printed: dict[Expr, CExpression]) -> CExpression:
        """Translate `root`, which is evaluated conditionally, so its temporaries are assigned in a comma expression."""
        assignments: list[str] = []

        def bind_temporary(ctype: str, name: str, value: CExpression) -> None:
            self.emit_line(f"{ctype} {name};")
            assignments.append(f"{name} = {value.text}")

        value = self._translate_dag(root, printed, bind_temporary)
        return CExpression(f"({', '.join(assignments)}, {value.text})") if assignments else value

    def _translate_dag(
        self, root: Expr, printed: dict[Expr, CExpression], bind_temporary: Callable[[str, str, CExpression], None]
    ) -> CExpression:
        """Translate `root` bottom-up, reusing the `printed` nodes. `bind_temporary` defines each temporary."""
        if root in printed:
            return printed[root]
        if not root.children:
            return self._translate_node(root, [])
        order, results = collect_nodes(root), dict(printed)
        needed = find_evaluated_nodes(root, is_lazy_select)
        use_counts = Counter(child for node in order if node not in printed for child in node.children)
        for node in order:
            if node in results or node not in needed:
                continue
            value = self._translate_node(
                node, [results.get(child) or self._translate_lazily(child, results) for child in node.children]
            )
            is_shared = use_counts[node] > 1 and not _is_cheap(node)
            if node is not root and isinstance(node, Op) and (is_shared or len(value.text) > _MAX_EXPRESSION_LENGTH):
                name = self.identifiers.create_unique("t_")
                bind_temporary(self.format_type(node.type), name, value)
                value = CExpression(name)
            results[node] = value
        return results[root]

    def _translate_node(self, node: Expr, args: list[CExpression]) -> CExpression:
        match node:
            case Const(value, type_):
                scalar = format_literal(value, type_.to_vector(False))
                return self.call_helper("broadcast", type_, scalar) if type_.vector else scalar
            case Var():
                return CExpression(self.use_symbol(node))
            case Load():
                lvalue = self._translate_access(node, args)
                return (
                    format_infix(lvalue, "!=", CExpression("0"), RELATIONAL)._replace(lvalue_text=lvalue.text)
                    if node.type == BOOL
                    else lvalue
                )
        assert isinstance(node, Op)
        return self.translate_operation(node, args)

    def _translate_access(self, load: Load, subscripts: list[CExpression]) -> CExpression:
        element = self.format_element(load, subscripts)
        if load.type.vector and not load.buffer.type.vector:
            self.use_vector_bytes()
            return CExpression(
                f"*({self.helpers.use_definition(f'po_{format_type_suffix(load.type)}_memory')} *)&{element}", UNARY
            )
        return CExpression(element)

    def call_helper(self, operation: str, type_: Type, *args: CExpression) -> CExpression:
        """Return a call of the helper for `operation` on `type_`, and define it if necessary."""
        name = f"po_{operation}_{format_type_suffix(type_)}"
        if type_.vector:
            self.use_vector_bytes()
        if HelperLibrary.is_complete(name):
            self.helpers.use_definition(name)
        elif name not in self.helpers:
            type_ = I64 if type_ == INT else type_
            lines = self.format_expansion(operation, type_, len(args))
            result = BOOL if operation in OPERATIONS and OPERATIONS[operation].is_predicate else type_
            signature = ", ".join(f"{self.format_type(type_)} {letter}" for letter in "abc"[: len(args)])
            header = f"PO_INLINE {self.format_type(result)} {name}({signature}) {{"
            self.helpers.define_with_dependencies(name, "\n    ".join([header, *lines]) + "\n}")
        return format_call(name, *args)

    def format_expansion(self, operation: str, type_: Type, arity: int) -> list[str]:
        """Return the body of a helper that computes `operation` on `a`, `b`, ..., or [] if it has no expansion."""
        parameters = [Var(letter, type_) for letter in "abc"[:arity]]
        if (operation, type_) in self._math_functions:
            return self.format_helper_body(self._math_functions[operation, type_], parameters)
        expansion = find_exact_expansion(operation, type_)
        return self.format_helper_body(expansion(*parameters), parameters) if expansion else []

    def format_helper_body(self, value: Expr, parameters: Sequence[Var]) -> list[str]:
        """Return the body of a helper with `parameters` that returns `value`."""
        printed: dict[Expr, CExpression] = {var: CExpression(var.name) for var in parameters}
        outer, self.identifiers = self.identifiers, IdentifierTable()
        with self.capture_lines(0) as lines:
            self.emit_line(f"return {self._translate_dag(value, printed, self._emit_temporary).text};")
        self.identifiers = outer
        return lines

    def translate_operation(self, node: Op, args: list[CExpression]) -> CExpression:
        """Hook: translate `node`, given its translated operands `args`."""
        match node.name:
            case "threads":
                return format_cast("int64_t", CExpression(self.helpers.use_definition("PO_THREADS")))
            case "clock":
                return format_call(self.helpers.use_definition("po_read_clock"))
            case "interrupted":
                return format_cast("bool", CExpression(f"({self.helpers.use_definition('PO_INTERRUPTED')})"))
            case "cast":
                return self.translate_cast(node.args[0].type, node.type, args[0])
            case "ratio":
                return self.call_helper("ratio", I64, *args)
        first = 1 if node.name == "select" else 0
        type_ = node.args[first].type
        if type_.is_integer and all(isinstance(arg, Const) for arg in node.args[first:]):
            args[first] = format_cast(self.format_type(type_), args[first])
        if node.name == "select":
            return CExpression(
                f"{args[0].to_operand(LOGICAL)} ? {args[1].to_operand(LOGICAL)} : {args[2].text}", CONDITIONAL
            )
        if node.name in COMPARISONS:
            return format_infix(args[0], COMPARISONS[node.name], args[1], RELATIONAL)
        return (self._translate_float_operation if type_.is_float else self._translate_integer_operation)(
            node, type_, args
        )

    def translate_cast(self, source: Type, target: Type, value: CExpression) -> CExpression:
        """Return the scalar `value` converted from `source` to `target`."""
        if target == source:
            return value
        if target == BOOL:
            return format_infix(value, "!=", CExpression("0"), RELATIONAL)
        if source.is_float and target.is_integer and self.needs_round_trip_workaround:
            # GCC 12 folds a float-integer-float round trip to trunc, which yields -0.0 instead of 0.0.
            value = format_infix(self.call_libm("trunc", source, value), "+", format_literal(0.0, source), ADDITIVE)
        if source.is_float and target.is_integer and target.bits < 64 and target != I32:
            value = format_cast(self.format_type(I32 if target.bits < 32 else I64), value)
        return format_cast(self.format_type(target), value)

    def call_libm(self, name: str, type_: Type, *args: CExpression) -> CExpression:
        """Hook: return a call of the math.h function `name` for `type_`."""
        function = get_libm_name(name, type_)
        if self.function.math == "strict":
            return format_call(function, *args)
        if (name, type_) in self._math_functions:
            return self.call_helper(name, type_, *args)
        if function in self.machine.vector_math:
            function = self.helpers.declare_vector_libm(name, type_, len(args))
        return format_call(function, *args)

    def _translate_float_operation(self, node: Op, type_: Type, args: list[CExpression]) -> CExpression:
        name, a = node.name, args[0]
        if name in ARITHMETIC:
            return format_infix(a, ARITHMETIC[name][0], args[1], ARITHMETIC[name][1])
        match name:
            case "neg":
                return format_prefix("-", a)
            case "abs":
                return self.call_libm("fabs", type_, a)
        if HelperLibrary.has_definition(f"po_{name}_{format_type_suffix(type_)}") or find_exact_expansion(name, type_):
            return self.call_helper(name, type_, *args)
        assert OPERATIONS[name].is_libm or name == "fma", f"{name} is not defined on {type_}"
        return self.call_libm(name, type_, *args)

    def _translate_integer_operation(self, node: Op, type_: Type, args: list[CExpression]) -> CExpression:
        name, a, b = _INTEGER_SYNONYMS.get(node.name, node.name), args[0], args[-1]
        if type_.kind in "bu":
            name = _UNSIGNED_SYNONYMS.get(name, name)
        last_constant = int(node.args[-1].value) if isinstance(node.args[-1], Const) else -1
        power_of_two = last_constant > 0 and last_constant & (last_constant - 1) == 0
        match name:
            case "add" | "sub" | "mul" | "neg":
                return self._translate_wrapping_arithmetic(name, type_, args)
            case "fma" | "muladd":
                return self._translate_wrapping_arithmetic(
                    "add", type_, [self._translate_wrapping_arithmetic("mul", type_, args[:2]), b]
                )
            case "and" | "or" if type_ == BOOL and not collect_loads(node.args[1]):
                return format_infix(a, BITWISE[name] * 2, b, LOGICAL)
            case "and" | "or" | "xor":
                return format_infix(a, BITWISE[name], b, BIT_OPERATION)
            case "not" if type_ == BOOL:
                return CExpression(f"!{a.to_operand(PRIMARY)}", BIT_OPERATION)
            case "not":
                return format_cast(self.format_type(type_), format_prefix("~", a))
            case "abs" if type_.kind in "bu":
                return a
            case "floor" | "ceil" | "trunc" | "rint" | "round":
                return a
            case "isnan" | "isinf" | "isfinite":
                return CExpression(f"((void){a.to_operand(UNARY)}, {format_literal(name == 'isfinite', BOOL).text})")
            case "signbit":
                return format_infix(a, "<", CExpression("0"), RELATIONAL)
            case "mul_overflows" if last_constant > 0:
                return self._translate_lazily(build_mul_overflow_test(node.args[0], last_constant), {node.args[0]: a})
            case "mul_overflows" if isinstance(node.args[0], Const) and node.args[0].value > 0:
                return self._translate_integer_operation(Op(name, node.args[::-1], BOOL), type_, args[::-1])
            case "shl" if 0 <= last_constant < type_.bits and type_.kind == "u" and type_.bits >= 32:
                return format_infix(a, "<<", b, BIT_OPERATION)
            case "shr" if 0 <= last_constant < type_.bits:
                return format_infix(a, ">>", b, BIT_OPERATION)
            case "floordiv" if power_of_two:
                return format_infix(a, ">>", CExpression(str(last_constant.bit_length() - 1)), BIT_OPERATION)
            case "mod" if power_of_two:
                return format_infix(a, "&", format_literal(last_constant - 1, type_), BIT_OPERATION)
            case "truncdiv" | "truncmod" if last_constant > 0:
                return format_infix(a, "/" if name == "truncdiv" else "%", b, MULTIPLICATIVE)
        return self.call_helper(name, type_, *args)

    def _translate_wrapping_arithmetic(self, name: str, type_: Type, args: list[CExpression]) -> CExpression:
        """Translate the operation `name`, as unsigned if it may overflow, since signed overflow is undefined in C."""
        cannot_overflow = type_ == INT or (type_.bits < 32 and (name != "mul" or type_.kind != "u"))
        if not cannot_overflow:
            unsigned_type = f"uint{max(type_.bits, 32)}_t"
            args = [arg.unsigned or format_cast(unsigned_type, arg) for arg in args]
        if name == "neg":
            value = format_prefix("-", args[0])
        else:
            value = format_infix(args[0], ARITHMETIC[name][0], args[1], ARITHMETIC[name][1])
        if type_ == BOOL:
            return format_infix(value, "!=", CExpression("0"), RELATIONAL)
        if type_ == INT or (type_.kind == "u" and type_.bits >= 32):
            return value if cannot_overflow else value._replace(unsigned=value)
        return format_cast(self.format_type(type_), value)._replace(unsigned=None if cannot_overflow else value)

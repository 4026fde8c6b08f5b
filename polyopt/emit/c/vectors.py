"""Translate vector operations to the vector extensions of GCC and Clang.

An operation for which the extensions have no syntax calls a helper. The helper is one instruction on targets known
to have it, and otherwise an inline expansion or a loop over the lanes. A mask has one bit per lane on AVX-512, and
is a vector of integers elsewhere.
"""

from collections.abc import Sequence

from polyopt.emit.c.expressions import (
    ARITHMETIC,
    BIT_OPERATION,
    BITWISE,
    CONDITIONAL,
    LOGICAL,
    MULTIPLICATIVE,
    UNARY,
    CExpression,
    ExpressionPrinter,
    format_call,
    format_cast,
    format_infix,
    format_literal,
    format_prefix,
    is_lazy_select,
)
from polyopt.emit.c.intrinsics import CONVERSIONS, get_helper_name
from polyopt.emit.c.prelude import (
    HelperLibrary,
    format_scalar_type,
    format_type_suffix,
    format_vector_libm_test,
    instantiate_template,
)
from polyopt.ir import BOOL, U8, Const, Expr, Op, Type, Var, VectorStore, const, op
from polyopt.ir.ops import VECTOR_LOADS, VECTOR_STORES, get_libm_name
from polyopt.support.unpatched_modules import math

_LANE_LOOP_HEADER = "for (size_t l = 0; l < PO_VECTOR_BYTES / BYTES; l++)"
_BUTTERFLY_SHUFFLES = {
    "defined(__clang__)": f'po_Tv b = a; _Pragma("unroll") {_LANE_LOOP_HEADER} {{ b[l] = a[l ^ HALF]; }}',
    "": "po_Tv b = __builtin_shuffle(a, po_iota_Iv() ^ HALF);",
}
"""By preprocessor condition, statements that set `b` to `a` with the lanes at distance `HALF` exchanged."""


def _mask_to_integer_type(type_: Type) -> Type:
    return type_.with_kind("i") if type_.kind == "b" else type_


def translate_vector_operation(printer: ExpressionPrinter, node: Op, args: list[CExpression]) -> CExpression | None:
    """Translate `node`, given its translated operands `args`. Return None if it is a scalar operation."""
    match node.name:
        case "lanes":
            return format_cast(
                "int64_t", CExpression(f"{printer.use_vector_bytes()} / {node.args[0].type.bytes}", MULTIPLICATIVE)
            )
        case "vector_registers":
            count = (
                printer.helpers.use_definition("PO_VECTOR_REGISTERS")
                if printer.portable
                else str(printer.machine.vector_registers)
            )
            return format_cast("int64_t", CExpression(count))
        case "broadcast":
            return printer.call_helper("broadcast", node.type, *args)
        case "unlikely":
            return format_call("__builtin_expect", args[0], CExpression("0"))
        case "iota":
            return printer.call_helper("iota", node.type)
        case "prefetch":
            return CExpression(f"(__builtin_prefetch(&{args[1].to_operand(UNARY)}), {args[0].text})")
        case "cast" if node.type.vector and not node.args[0].type.vector:
            scalar = printer.translate_cast(node.args[0].type, node.type.to_vector(False), args[0])
            return printer.call_helper("broadcast", node.type, scalar)
        case "widen" | "narrow":
            return format_call(_use_resize_helper(printer, node), *args)
        case "prefix_mask":
            return format_call(_use_vector_helper(printer, "prefix_mask", node.type, node.type, ["int64_t"]), *args)
        case "any_lane":
            mask = node.args[0].type
            return format_call(_use_vector_helper(printer, "any_lane", mask, "bool", [mask]), *args)
        case name if name in VECTOR_LOADS or name in VECTOR_STORES:
            function = _use_access_helper(printer, name, node.type, node.args[1].type)
            return format_call(function, args[0], CExpression(f"&{args[1].lvalue_text or args[1].text}"), *args[2:])
    if node.args and (type_ := node.args[-1].type).vector:
        return _translate_lanewise_operation(printer, node, type_, args)
    return None


def emit_vector_store(printer: ExpressionPrinter, store: VectorStore) -> None:
    """Emit `store` as a helper call. Its operands are translated together, so that they share temporaries."""
    call = Op(store.operation, (store.mask, store.base, store.value, *store.addressing), store.value.type)
    printer.emit_line(f"{printer.format_expression(call)};")


def _use_access_helper(printer: ExpressionPrinter, operation: str, type_: Type, element: Type) -> str:
    """Return the helper for a masked access to elements of type `element`, with lanes of type `type_`."""
    printer.use_vector_bytes()
    stored_type = U8 if element == BOOL else element
    name = f"po_{get_helper_name(operation, element)}_{format_type_suffix(stored_type.to_vector())}"
    return printer.helpers.use_definition(name, type_.to_vector(False))


def _translate_lanewise_operation(
    printer: ExpressionPrinter, node: Op, type_: Type, args: list[CExpression]
) -> CExpression:
    name, last = "muladd" if node.name == "fma" else node.name, node.args[-1]
    if name in BITWISE:
        return format_infix(args[0], BITWISE[name], args[1], BIT_OPERATION)
    match name:
        case "not":
            return format_cast(printer.format_type(type_), format_prefix("~", args[0]))
        case "bitcast":
            return format_cast(printer.format_type(node.type), args[0])
        case "cast":
            if type_.is_float and node.type.is_integer and printer.needs_round_trip_workaround:
                args = [printer.call_helper("clear_fractions", type_, *args)]
            if conversion := CONVERSIONS.get((type_, node.type)):
                return format_call(_use_vector_helper(printer, conversion, type_, node.type, [type_]), *args)
            return format_call("__builtin_convertvector", args[0], CExpression(printer.format_type(node.type)))
        case "ratio":
            return format_call(_use_vector_helper(printer, name, type_, node.type, [type_, type_]), *args)
        case "select" if is_lazy_select(node):
            return CExpression(
                f"{args[0].to_operand(LOGICAL)} ? {args[1].to_operand(LOGICAL)} : {args[2].text}", CONDITIONAL
            )
        case "shr" | "shl" if isinstance(last, Const) and 0 <= last.value < type_.bits:
            count = format_literal(last.value, type_.to_vector(False))
            if name == "shr":
                return format_infix(args[0], ">>", count, BIT_OPERATION)
            return format_cast(
                printer.format_type(type_),
                format_infix(_to_unsigned(printer, type_, args[0]), "<<", count, BIT_OPERATION),
            )
        case "add" | "sub" | "mul" | "div" | "neg":
            args = [_to_unsigned(printer, type_, arg) for arg in args]
            value = (
                format_prefix("-", *args)
                if name == "neg"
                else format_infix(args[0], ARITHMETIC[name][0], args[1], ARITHMETIC[name][1])
            )
            return format_cast(printer.format_type(type_), value) if type_.kind == "i" else value
    if name.startswith("reduce_"):
        return format_call(_use_reduction_helper(printer, name.removeprefix("reduce_"), type_), *args)
    parameters = [arg.type for arg in node.args]
    return format_call(_use_vector_helper(printer, name, type_, node.type, parameters), *args)


def _to_unsigned(printer: ExpressionPrinter, type_: Type, value: CExpression) -> CExpression:
    return format_cast(printer.format_type(type_.with_kind("u")), value) if type_.kind == "i" else value


def _use_vector_helper(
    printer: ExpressionPrinter, operation: str, type_: Type, result: Type | str, parameters: Sequence[Type | str]
) -> str:
    printer.use_vector_bytes()
    name = f"po_{get_helper_name(operation, type_)}_{format_type_suffix(type_)}"
    if HelperLibrary.is_complete(name):
        return printer.helpers.use_definition(name)
    if name not in printer.helpers:
        if operation == "fmod":
            scalarized = _format_scalarized_body(printer, operation, type_, result, 2)
            bodies = {
                "(PO_AVX512 || PO_AVX) && defined(__FMA__)": _format_fmod_body(printer, type_, scalarized),
                "": scalarized,
            }
        elif lines := printer.format_expansion(operation, type_, len(parameters)):
            bodies = {"": "\n    ".join(lines)}
        else:
            bodies = _format_vector_libm_bodies(printer, operation, type_, len(parameters))
            bodies[""] = _format_scalarized_body(printer, operation, type_, result, len(parameters))
        _define_helper(printer, name, type_, result, parameters, bodies)
    return name


def _define_helper(
    printer: ExpressionPrinter,
    name: str,
    type_: Type,
    result: Type | str,
    parameters: Sequence[Type | str],
    bodies: dict[str, str],
) -> None:
    """Define the helper `name`. `bodies` maps a preprocessor condition to statements; "" is the default.

    If a header defines `name`, `bodies` only serve the targets for which it has no instruction.
    """
    return_type, *ctypes = (printer.format_type(t) if isinstance(t, Type) else t for t in (result, *parameters))
    lines = []
    for index, (condition, text) in enumerate(bodies.items()):
        if len(bodies) > 1:
            lines.append(f"#{'elif' if index else 'if'} {condition}" if condition else "#else")
        lines.append(f"    {text}")
    if len(bodies) > 1:
        lines.append("#endif")
    body = instantiate_template("\n".join(lines), type_.to_vector(False))
    if HelperLibrary.has_definition(name):
        printer.helpers.use_with_body(name, body)
    else:
        signature = ", ".join(f"{ctype} {letter}" for ctype, letter in zip(ctypes, "abc", strict=False))
        printer.helpers.define_with_dependencies(name, f"PO_INLINE {return_type} {name}({signature}) {{\n{body}\n}}")


def _format_scalarized_body(
    printer: ExpressionPrinter, operation: str, type_: Type, result: Type | str, arity: int
) -> str:
    assert result == type_, f"cannot scalarize {operation}: result type {result} differs from {type_}"
    node = op(operation, *[Var("lane", type_.to_vector(False))] * arity)
    assert isinstance(node, Op)
    value = printer.translate_operation(node, [CExpression(f"{letter}[l]") for letter in "abc"[:arity]]).text
    return f"po_Tv r = {{0}}; {_LANE_LOOP_HEADER} {{ r[l] = {value}; }} return r;"


def _format_fmod_body(printer: ExpressionPrinter, type_: Type, slow_path: str) -> str:
    """Compute `fmod` with one FMA, as the scalar helper does. That is exact unless a quotient is too large."""
    a, b = Var("a", type_), Var("b", type_)
    x, y = op("abs", a), op("abs", b)
    quotient = op("trunc", op("div", x, y))
    remainder = op("muladd", -quotient, y, x)
    is_exact = op("and", op("lt", quotient, 2.0 ** (23 if type_.bits == 32 else 52)), op("lt", y, math.inf))
    value = op("copysign", op("select", op("lt", remainder, 0), remainder + y, remainder), a)
    test = printer.format_helper_body(Op("any_lane", (op("not", is_exact),), BOOL), (a, b))
    needs_slow_path = test[-1].removeprefix("return ").removesuffix(";")
    return "\n    ".join(
        ["{", *test[:-1], f"if ({needs_slow_path}) {{ {slow_path} }}", "}", *printer.format_helper_body(value, (a, b))]
    )


def _format_vector_libm_bodies(printer: ExpressionPrinter, operation: str, type_: Type, arity: int) -> dict[str, str]:
    """Map preprocessor conditions to calls of glibc's vector `operation`, mangled as in the x86-64 vector ABI."""
    function = get_libm_name(operation, type_)
    if printer.function.math == "strict" or function not in printer.machine.vector_math:
        return {}
    bodies = {}
    for target, letter, size in (("PO_AVX512", "e", 64), ("PO_AVX", "d", 32)):
        symbol = f"_ZGV{letter}N{size // type_.bytes}{'v' * arity}_{function}"
        declaration = f"extern po_Tv {symbol}({', '.join(['po_Tv'] * arity)}) __attribute__((const));"
        bodies[f"{target} && {format_vector_libm_test(operation)}"] = (
            f"{declaration} return {symbol}({', '.join('ab'[:arity])});"
        )
    return bodies


def _use_resize_helper(printer: ExpressionPrinter, node: Op) -> str:
    """Return the helper for `node`: `widen` extends the half that operand 2 selects, `narrow` packs two vectors."""
    source, target = node.args[0].type, node.type
    name = f"po_{node.name}_{format_type_suffix(source)}_{format_type_suffix(target)}"
    widens = node.name == "widen"
    narrow_type = f"po_{format_type_suffix(_mask_to_integer_type(source if widens else target))}"
    union = f"union {{ {narrow_type} whole; {narrow_type}_half part[2]; }} u"
    if widens:
        wide_type = f"po_{format_type_suffix(_mask_to_integer_type(target))}"
        default = f"{union} = {{a}}; return __builtin_convertvector(u.part[b], {wide_type});"
    else:
        halves = (f"u.part[{n}] = __builtin_convertvector({x}, {narrow_type}_half);" for n, x in enumerate("ab"))
        default = f"{union}; {' '.join(halves)} return u.whole;"
    _define_helper(printer, name, target, target, [source, "int" if widens else source], {"": default})
    return name


def _use_reduction_helper(printer: ExpressionPrinter, operator: str, type_: Type) -> str:
    name = f"po_reduce_{operator}_{format_type_suffix(type_)}"
    if name not in printer.helpers:
        node: Expr = op(operator, const(0, type_), const(0, type_))
        assert isinstance(node, Op)
        step = printer.translate_operation(node, [CExpression("a"), CExpression("b")]).text
        distances = [2**power for power in reversed(range((64 // type_.bytes).bit_length() - 1))]
        bodies = {}
        for target, shuffle in _BUTTERFLY_SHUFFLES.items():
            steps = [
                f"if (PO_VECTOR_BYTES > {distance * type_.bytes}) "
                f"{{ {shuffle.replace('HALF', str(distance))} a = {step}; }}"
                for distance in distances
            ]
            bodies[target] = "\n    ".join([*steps, "return a[0];"])
        _define_helper(printer, name, type_, format_scalar_type(type_), [type_], bodies)
    return name

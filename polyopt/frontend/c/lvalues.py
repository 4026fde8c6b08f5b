"""Lower C lvalues (variables, array elements, pointer targets and members) to IR scalars and buffers."""

from pycparser import c_ast

from polyopt.frontend.c.arithmetic import Number, convert_number, wrap_expression
from polyopt.frontend.c.context import Context
from polyopt.frontend.c.name_resolution import MAX_INLINED_CONSTANT
from polyopt.frontend.c.symbols import (
    Address,
    Aggregate,
    ConditionalPointer,
    ExternalArray,
    LocalStruct,
    Lvalue,
    MemoryLvalue,
    MemoryOrigin,
    Reference,
    Value,
    Variable,
)
from polyopt.frontend.c.types import Array, CType, Pointer, Scalar, Struct, UnsupportedType
from polyopt.ir import INT, ONE, ZERO, Assign, Buffer, Const, Expr, Load, Var, const
from polyopt.support.unpatched_modules import math


def decay_to_pointer(context: Context, lvalue: MemoryLvalue, node: c_ast.Node) -> Address:
    """Return the pointer that the array `lvalue` decays to, or the value of the pointer `lvalue`."""
    if isinstance(lvalue.ctype, Array):
        context.array_extents[lvalue.format_expression()] = lvalue.ctype.extent
        return Address(lvalue.append_step(lvalue.ctype.element, ZERO))
    assert isinstance(lvalue.ctype, Pointer)
    if isinstance(lvalue.base, MemoryOrigin) and lvalue.members == (None,) and isinstance(lvalue.ctype.element, Scalar):
        return Address(
            MemoryLvalue(lvalue.ctype.element, MemoryOrigin(lvalue.base.text, is_table=True), (*lvalue.path, ZERO))
        )
    if not _is_invariant_member(lvalue):
        raise context.create_error(node, "an array of pointers", "use one block of memory, as in `double (*a)[n]`")
    origin = MemoryOrigin(_hoist_member_access(context, lvalue), is_restrict=lvalue.ctype.is_restrict)
    return Address(MemoryLvalue(lvalue.ctype.element, origin, (ZERO,)))


def _is_invariant_member(lvalue: MemoryLvalue) -> bool:
    """Return whether `lvalue` is a member such as `p->size`, which is the same object throughout the region."""
    is_member = isinstance(lvalue.base, MemoryOrigin) and isinstance(lvalue.path[-1], str)
    return is_member and all(step is ZERO for step in lvalue.subscripts)


def _hoist_member_access(context: Context, lvalue: MemoryLvalue) -> str:
    """Return the C expression for `lvalue`, which is read on entry, and require that its base pointer is not null."""
    if isinstance(lvalue.base, MemoryOrigin) and not lvalue.base.is_object:
        context.interface.entry_conditions[lvalue.base.text] = None
    return lvalue.format_expression()


def lower_element(context: Context, lvalue: MemoryLvalue, node: c_ast.Node) -> Load:
    """Return the load of the scalar `lvalue`, and add its array to the interface on first use."""
    if not isinstance(lvalue.ctype, Scalar):
        kind = (
            f"of type {lvalue.ctype.description}"
            if isinstance(lvalue.ctype, UnsupportedType)
            else "that is not a number"
        )
        raise context.create_error(node, f"a value {kind}")
    if isinstance(lvalue.base, Buffer):
        return lvalue.base[lvalue.subscripts]
    text = lvalue.format_expression()
    if text not in context.interface.arrays:
        context.interface.arrays[text] = ExternalArray(
            _create_buffer(context, lvalue, lvalue.ctype), lvalue.ctype, lvalue
        )
        context.interface.types[text] = lvalue.ctype.type_name
    return context.interface.arrays[text].buffer[lvalue.subscripts]


def _create_buffer(context: Context, lvalue: MemoryLvalue, ctype: Scalar) -> Buffer:
    """Create the buffer for `lvalue`. Its extents and strides use `sizeof`, so they are evaluated at build time."""
    assert isinstance(lvalue.base, MemoryOrigin)
    name_parts = lvalue.base.text.replace("->", ".").replace("[0]", "").split(".")
    name = context.resolver.generate_name("_".join([*name_parts, *filter(None, lvalue.members)]))
    axes = [depth for depth, member in enumerate(lvalue.members) if member is None]
    shape = [_compute_axis_extent(context, lvalue, depth, name, axis) for axis, depth in enumerate(axes)]
    strides: list[Expr] = []
    for axis, depth in reversed(list(enumerate(axes))):
        if depth + 1 == len(lvalue.path):
            strides.insert(0, ONE)
        elif depth + 1 in axes:
            strides.insert(0, strides[0] * shape[axis + 1])
        else:
            sizes = f"sizeof {lvalue.format_expression(depth + 1)}", f"sizeof {lvalue.format_expression()}"
            context.interface.entry_conditions[f"{sizes[0]} % {sizes[1]} == 0"] = None
            strides.insert(0, context.resolver.intern_argument(f"{name}_step{axis}", f"{sizes[0]} / ({sizes[1]})"))
    return Buffer(name, ctype.type, tuple(shape), tuple(strides))


def _compute_axis_extent(context: Context, lvalue: MemoryLvalue, depth: int, name: str, axis: int) -> Expr:
    """Return the extent of `axis`. The extent of a pointer is not an input: it is derived from the subscripts."""
    name = f"{name.partition('.')[0]}_n{axis}"
    array = lvalue.format_expression(depth)
    declared_extent = (
        None if isinstance(lvalue.base, MemoryOrigin) and lvalue.base.is_table else context.array_extents.get(array)
    )
    if declared_extent is None:
        return Var(context.resolver.generate_name(name), INT)
    text, number = f"sizeof {array} / sizeof {array}[0]", context.dispatch.evaluate_constant(context, declared_extent)
    if number and isinstance(number.index, Const) and number.index.value <= MAX_INLINED_CONSTANT:
        context.interface.entry_conditions[f"{text} == {number.index.value}"] = None
        return number.index
    var = context.resolver.intern_argument(name, text)
    if number and isinstance(number.index, Const):
        context.interface.likely_values[var] = int(number.index.value)
    return var


def compute_sizeof(context: Context, operand: Lvalue | CType, node: c_ast.Node) -> Expr:
    """Return the size of `operand` in bytes.

    That of an external aggregate is an input, as it may depend on a macro.
    """
    if (
        isinstance(operand, MemoryLvalue)
        and isinstance(operand.base, MemoryOrigin)
        and not isinstance(operand.ctype, Scalar)
    ):
        return context.resolver.intern_argument("size", f"sizeof {operand.format_expression()}")
    ctype = getattr(operand, "ctype", operand)
    if isinstance(operand, MemoryLvalue) and isinstance(operand.base, Buffer):
        return math.prod(operand.base.shape[len(operand.path) :], start=const(operand.base.type.bytes))
    if not isinstance(ctype, Scalar):
        raise context.create_error(node, "sizeof on this type", "compute the size before the region")
    if isinstance(operand, MemoryLvalue):
        context.interface.types[operand.format_expression()] = ctype.type_name
    return const(ctype.type.bytes)


def dereference_pointer(context: Context, pointer: Value, node: c_ast.Node) -> Lvalue:
    """Return the lvalue that `pointer` points to."""
    if isinstance(pointer, ConditionalPointer):
        raise context.create_error(
            node, "a subscript on a conditional pointer expression", "assign it to a pointer first"
        )
    if not isinstance(pointer, Address | Reference):
        raise context.create_error(node, "a subscript or `*` on a non-pointer operand")
    return pointer.lvalue if isinstance(pointer, Address) else pointer.target


def take_address(context: Context, target: Lvalue, node: c_ast.Node) -> Value:
    """Return a pointer to `target`."""
    if isinstance(target, MemoryLvalue) and target.path and isinstance(target.path[-1], Expr):
        return Address(target)
    if isinstance(target, Number) or (isinstance(target, Variable) and (target.is_tracked or not target.var)):
        raise context.create_error(node, "the address of a constant or of a pointer variable", "pass its value")
    return Reference(context.snapshot_subscripts(target) if isinstance(target, MemoryLvalue) else target)


def select_member(
    context: Context, structure: Lvalue, name: str, node: c_ast.Node, *, is_element: bool = False
) -> Lvalue:
    """Return the member `name` of `structure`.

    An invariant scalar member becomes a variable, so it can bound a loop.
    """
    if isinstance(structure, LocalStruct) and name in structure.members:
        return structure.members[name]
    ctype = (
        context.resolver.get_member_types(structure.ctype).get(name) if isinstance(structure.ctype, Struct) else None
    )
    if ctype is None or not isinstance(structure, MemoryLvalue):
        raise context.create_error(node, f"the member `{name}` of an operand that is not a plain structure")
    lvalue = structure.append_step(ctype, name)
    if is_element or not (
        isinstance(ctype, Scalar) and isinstance(lvalue.base, MemoryOrigin) and _is_invariant_member(lvalue)
    ):
        return lvalue
    text = _hoist_member_access(context, lvalue)
    if text not in context.member_variables:
        is_modified = name in context.assigned_members or name in context.resolver.address_taken_in_region
        context.member_variables[text] = context.resolver.create_external_scalar(
            text, ctype, lvalue.base, may_escape=True, is_modified=is_modified
        )
    return context.member_variables[text]


def _get_member_lvalues(context: Context, structure: LocalStruct | MemoryLvalue, node: c_ast.Node) -> dict[str, Lvalue]:
    assert isinstance(structure.ctype, Struct)
    members = context.resolver.get_member_types(structure.ctype)
    if not members or any(isinstance(ctype, Array) for ctype in members.values()):
        raise context.create_error(
            node, "a copy of a structure that is incomplete or has an array member", "copy the members individually"
        )
    is_element = isinstance(structure, MemoryLvalue) and any(step is not ZERO for step in structure.subscripts)
    return {name: select_member(context, structure, name, node, is_element=is_element) for name in members}


def load_value(context: Context, source: Lvalue, node: c_ast.Node) -> Value:
    """Return the value of the lvalue `source`."""
    match source:
        case Variable():
            if value := context.get_value(source):
                return value
            construct = f"`{source.name}`, whose target cannot be determined at compile time"
            raise context.create_error(node, construct, "subscript the arrays themselves")
        case LocalStruct() | MemoryLvalue(Struct()):
            return Aggregate(
                {
                    name: load_value(context, member, node)
                    for name, member in _get_member_lvalues(context, source, node).items()
                }
            )
        case MemoryLvalue(Array() | Pointer()):
            return decay_to_pointer(context, source, node)
        case MemoryLvalue(ctype):
            element = lower_element(context, source, node)
            assert isinstance(ctype, Scalar)
            return wrap_expression(ctype, element)
    return source


def store_value(context: Context, target: Lvalue, value: Value, node: c_ast.Node) -> None:
    """Emit the assignment of `value` to `target`."""
    match target, value:
        case Variable(ctype=Scalar()) as variable, Number():
            context.assign_variable(variable, value)
        case Variable(ctype=Pointer()) as variable, Address() | ConditionalPointer() | Reference():
            check_pointer_type(context, variable.ctype, value, node)
            context.assign_variable(variable, value)
        case MemoryLvalue(Scalar() as ctype) as lvalue, Number() as number:
            context.emit_statement(Assign(lower_element(context, lvalue, node), convert_number(number, ctype).expr))
        case (LocalStruct() | MemoryLvalue(Struct())) as structure, Aggregate(members):
            member_lvalues = _get_member_lvalues(context, structure, node)
            member_values = [context.snapshot_value(members[name], name) for name in members]
            if any(
                isinstance(member_lvalue, Variable) and member_lvalue.is_tracked and member_lvalue.initial
                for member_lvalue in member_lvalues.values()
            ):
                raise context.create_error(node, "an assignment to this whole structure", "assign its members")
            for member_lvalue, member_value in zip(member_lvalues.values(), member_values, strict=True):
                store_value(context, member_lvalue, member_value, node)
        case MemoryLvalue(UnsupportedType(description)), _:
            raise context.create_error(node, f"an assignment to a value of type {description}")
        case _:
            raise context.create_error(node, "an assignment between these operand types")


def check_pointer_type(context: Context, ctype: CType, value: Value, node: c_ast.Node) -> None:
    """Raise `UnsupportedError` unless every possible value of the pointer `value` has the type `ctype`."""
    cases = value.iter_cases() if isinstance(value, ConditionalPointer) else [value]
    if any(ctype != Pointer(dereference_pointer(context, case, node).ctype) for case in cases):
        raise context.create_error(node, "a conversion between pointer types", "convert it before the region")

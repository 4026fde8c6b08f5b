"""Lower the declarations of variables, structures and arrays in a region."""

from collections.abc import Callable, Iterator, Sequence

from pycparser import c_ast

from polyopt.analysis.loop_info import build_loop_nest
from polyopt.frontend.c.arithmetic import convert_number, wrap_index
from polyopt.frontend.c.context import Context
from polyopt.frontend.c.expressions import lower_expression, lower_number
from polyopt.frontend.c.lvalues import store_value
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.symbols import Address, LocalStruct, Lvalue, MemoryLvalue, Variable, iter_variables
from polyopt.frontend.c.types import C_INT, Array, CType, Pointer, Scalar, Struct, UnsupportedType
from polyopt.ir import INT, ONE, ZERO, Alloc, Assign, Const, Expr, Load, Var, const, make_buffer, op
from polyopt.ir.polynomial import Polynomial

_MAX_INITIALIZER_LENGTH = 1024


def declare_variable(
    context: Context, name: str, ctype: CType, node: c_ast.Node, *, is_tracked: bool = True
) -> Variable | LocalStruct:
    """Create a variable of type `ctype`, or one variable per member if `ctype` is a structure."""
    is_tracked = is_tracked and (isinstance(ctype, Pointer) or name not in context.resolver.address_taken_in_region)
    if isinstance(ctype, Struct):
        untracked_members = context.assigned_members | context.resolver.address_taken_in_region
        members = {
            member: declare_variable(
                context,
                f"{name}_{member}",
                member_type,
                node,
                is_tracked=is_tracked and member not in untracked_members,
            )
            for member, member_type in context.resolver.get_member_types(ctype).items()
        }
        return LocalStruct(ctype, members)
    if not isinstance(ctype, Scalar | Pointer):
        kind = ctype.description if isinstance(ctype, UnsupportedType) else "array"
        raise context.create_error(node, f"`{name}`, which is of type {kind}", "use integers, floats and doubles")
    var = Var(context.resolver.generate_name(name), ctype.type) if isinstance(ctype, Scalar) else None
    return Variable(name, ctype, var, is_tracked=is_tracked)


def lower_declaration(context: Context, node: c_ast.Decl) -> None:
    """Declare the object of `node` in the current scope, and emit its initializer."""
    if "extern" in node.storage or ("static" in node.storage and "const" not in node.quals) or not node.name:
        raise context.create_error(
            node, "an extern, mutable static or unnamed declaration", "move it before the region"
        )
    if "cleanup" in context.resolver.unit.get_attributes(node):
        raise context.create_error(
            node, f"`{node.name}`, which has the attribute `cleanup`", "declare it before the region"
        )
    ctype = context.resolver.resolve_region_type(node.type)
    if isinstance(ctype, Array):
        return _declare_array(context, node, ctype)
    target = declare_variable(context, node.name, ctype, node)
    target = target if context.resolver.in_helper else context.declared_variables.setdefault(node, target)
    context.resolver.locals[node.name] = target
    context.static_values |= dict.fromkeys(iter_variables(target))
    return _initialize_variable(context, target, node.init) if node.init else None


def lower_compound_literal(context: Context, node: c_ast.CompoundLiteral) -> Lvalue:
    """Return an unnamed variable that is initialized from the compound literal `node`."""
    target = declare_variable(context, "literal", context.resolver.resolve_region_type(node.type), node)
    _initialize_variable(context, target, node.init)
    return target


def _initialize_variable(
    context: Context, target: Variable | LocalStruct, node: c_ast.Node | None, parent: c_ast.Node | None = None
) -> None:
    """Initialize `target` from `node`. Members without an initializer are zero; `parent` locates their errors."""
    if isinstance(target, LocalStruct) and (node is None or isinstance(node, c_ast.InitList)):
        initializers, names = {}, [*target.members]
        index = 0
        for initializer in node.exprs if node else ():
            if isinstance(initializer, c_ast.NamedInitializer) and len(initializer.name) == 1:
                index, initializer = names.index(initializer.name[0].name), initializer.expr
            initializers[names[min(index, len(names) - 1)]] = initializer
            index += 1
        for name, member in target.members.items():
            _initialize_variable(context, member, initializers.get(name), node or parent)
    elif node is None:
        store_value(context, target, wrap_index(C_INT, ZERO), parent)
    else:
        allocation = _lower_allocation(context, target, node) if isinstance(target, Variable) else None
        store_value(context, target, allocation or lower_expression(context, node), node)


def _lower_allocation(context: Context, pointer: Variable, node: c_ast.Node) -> Address | None:
    """Lower a `malloc` or `calloc` that initializes `pointer` to a block-scoped array.

    Return None for other `node`s.
    """
    call = node.expr if isinstance(node, c_ast.Cast) else node
    name = ast_queries.get_identifier(call.name) if isinstance(call, c_ast.FuncCall) else None
    ctype = pointer.ctype.element if isinstance(pointer.ctype, Pointer) else None
    if (
        name not in ("malloc", "calloc")
        or not isinstance(ctype, Scalar)
        or context.resolver.unit.find_function_definition(name)
    ):
        return None
    size = ONE
    for argument in ast_queries.get_items(call.args):
        size *= context.to_offset(lower_number(context, argument))
    count = context.copy_to_temporary(compute_element_count(context, size, ctype, node), "n")
    array = make_buffer(context.resolver.generate_name(pointer.name), ctype.type, (count,))
    context.emit_statement(Alloc(array))
    if name == "calloc":
        emit_store_loops(context, [count], lambda indices: (array[indices], const(0, array.type)))
    return Address(MemoryLvalue(ctype, array, (ZERO,)))


def compute_element_count(context: Context, byte_count: Expr, ctype: Scalar, node: c_ast.Node) -> Expr:
    """Return the number of elements of type `ctype` in `byte_count` bytes."""
    count, remainder = divmod(Polynomial.from_expr(byte_count), Polynomial.from_expr(const(ctype.type.bytes)))
    return divide_exactly(context, byte_count, const(ctype.type.bytes), node) if remainder else count.expr


def divide_exactly(context: Context, byte_count: Expr, unit_size: Expr, node: c_ast.Node) -> Expr:
    """Return `byte_count

    unit_size`, and add a guard that the remainder is zero.
    """
    if not context.is_invariant(byte_count):
        raise context.create_error(node, "a size that is not a whole number of elements or rows", "write it as loops")
    context.guards.append(op("eq", byte_count % unit_size, 0))
    return byte_count // unit_size


def emit_store_loops(
    context: Context, shape: Sequence[Expr], build_store: Callable[[tuple[Var, ...]], tuple[Load, Expr]]
) -> None:
    """Emit a loop nest over `shape`. `build_store` maps the loop counters to the store's target and value."""
    counters = tuple(Var(context.resolver.generate_name("i"), INT) for _ in shape)
    context.emit_statement(build_loop_nest(counters, shape, Assign(*build_store(counters), location=context.location)))


def _declare_array(context: Context, node: c_ast.Decl, ctype: Array) -> None:
    shape: list[Expr] = []
    element: CType = ctype
    while isinstance(element, Array):
        extent = (
            context.specialize_constant(lower_number(context, element.extent)) if element.extent and node.init else None
        )
        extent = extent or (lower_number(context, element.extent) if element.extent else None)
        size = context.to_offset(extent) if extent else const(len(getattr(node.init, "exprs", ())))
        shape.append(context.copy_to_temporary(size, "n"))
        element = element.element
    if not isinstance(element, Scalar):
        kind = element.description if isinstance(element, UnsupportedType) else "non-arithmetic elements"
        raise context.create_error(node, f"`{node.name}`, a local array of {kind}")
    array = make_buffer(context.resolver.generate_name(node.name), element.type, tuple(shape))
    context.emit_statement(Alloc(array))
    context.resolver.locals[node.name] = MemoryLvalue(ctype, array)
    if node.init is None:
        return
    initializers = dict(_flatten_initializers(context, node.init, len(shape)))
    if not isinstance(array.size, Const) or array.size.value > len(initializers):
        emit_store_loops(context, shape, lambda indices: (array[indices], const(0, array.type)))
    for index, expression in initializers.items():
        context.emit_statement(Assign(array[index], convert_number(lower_number(context, expression), element).expr))


def _flatten_initializers(
    context: Context, node: c_ast.Node, rank: int
) -> Iterator[tuple[tuple[int, ...], c_ast.Node]]:
    if not isinstance(node, c_ast.InitList) and rank == 0:
        yield (), node
    elif isinstance(node, c_ast.InitList) and rank and len(node.exprs) <= _MAX_INITIALIZER_LENGTH:
        for outer_index, initializer in enumerate(node.exprs):
            has_elided_braces = len(node.exprs) == 1 and not isinstance(
                initializer, c_ast.InitList | c_ast.NamedInitializer
            )
            elements = (
                [((0,) * (rank - 1), initializer)]
                if has_elided_braces
                else _flatten_initializers(context, initializer, rank - 1)
            )
            yield from (((outer_index, *index), value) for index, value in elements)
    else:
        raise context.create_error(
            node,
            "an initializer list that is too long or does not match the array's rank",
            "give each row its own braces, or declare it before the region",
        )

"""Translate one region to an IR function."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from pycparser import c_ast

from polyopt.analysis.isl_conversion import NotAffineError
from polyopt.analysis.liveness import compute_live_before
from polyopt.analysis.loop_scope import LoopScope, collect_access_scopes, walk_accesses
from polyopt.frontend.c.arithmetic import Number, wrap_index
from polyopt.frontend.c.calls import lower_call
from polyopt.frontend.c.context import Context, Dispatch
from polyopt.frontend.c.declarations import lower_compound_literal
from polyopt.frontend.c.expressions import evaluate_at_entry, evaluate_constant
from polyopt.frontend.c.footprint import Footprint, compute_footprint
from polyopt.frontend.c.loops import lower_loop
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.parse.preprocess import MarkedRegion, PreprocessedFile, find_region_offsets
from polyopt.frontend.c.parse.translation_unit import create_unsupported_error
from polyopt.frontend.c.statements import lower_statements
from polyopt.frontend.c.symbols import (
    Address,
    ConditionalPointer,
    ExternalArray,
    Interface,
    MemoryOrigin,
    Value,
    Variable,
)
from polyopt.frontend.c.types import Scalar
from polyopt.ir import (
    INT,
    TRUE,
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Const,
    Expr,
    Function,
    MathMode,
    Module,
    Op,
    Var,
    const,
    op,
)
from polyopt.ir.effects import collect_symbols, get_effects
from polyopt.ir.names import get_base_name
from polyopt.ir.traversal import (
    collect_nodes,
    collect_variables,
    get_child_blocks,
    replace_buffers,
    substitute_block,
    substitute_expr,
)
from polyopt.transforms.inline_calls import inline_calls
from polyopt.transforms.redirect_accesses import redirect_accesses
from polyopt.transforms.simplify.dead_code import eliminate_dead_scalars

DEFAULT_SIZE_HINT = 1000
"""The size hint for an integer input whose value is unknown."""


@dataclass(frozen=True)
class LiveOutPointer:
    """A pointer that is assigned in the region and read after it. Its final value is `bases[base_index] + offset`."""

    variable: Variable
    bases: tuple[str, ...]
    base_index: Variable
    offset: Variable


@dataclass(frozen=True)
class Region:
    """A translated region: its IR function, and the data that is needed to call that function from the C file."""

    function: Function
    interface: Interface
    footprint: Footprint
    declared_scalars: tuple[Variable, ...]
    """The scalars that are declared in the region and read after it."""
    pointers: tuple[LiveOutPointer, ...]
    marked_region: MarkedRegion
    file: PreprocessedFile

    @property
    def function_start_line(self) -> int:
        """The line on which the enclosing function starts."""
        offsets = find_region_offsets(self.file.unit, self.marked_region.region_index)
        declaration = self.file.unit.find_enclosing_declaration(offsets[0]) if offsets else None
        assert declaration is not None
        return declaration.location.line

    @cached_property
    def arrays(self) -> dict[Buffer, ExternalArray]:
        """The external array for each buffer parameter."""
        return {array.buffer: array for array in self.interface.arrays.values() if array.buffer in self.function.params}

    @cached_property
    def scalars(self) -> dict[Var, Variable]:
        """The C variable for each IR scalar that is visible outside the region."""
        pointer_parts = (variable for pointer in self.pointers for variable in (pointer.base_index, pointer.offset))
        return {
            variable.var: variable
            for variable in (*self.interface.variables, *self.declared_scalars, *pointer_parts)
            if variable.var
        }

    @cached_property
    def results(self) -> dict[Var, Variable]:
        """The live-out scalars, which are stored when the region ends."""
        return {var: variable for var, variable in self.scalars.items() if var in self.function.live_out}

    @cached_property
    def scalars_by_address(self) -> list[Variable]:
        """The scalars that are passed by address: the results, and those that are tested for overlap."""
        checked = (
            memory_object for memory_object in self.footprint.checked_objects if isinstance(memory_object, Variable)
        )
        return list(dict.fromkeys((*self.results.values(), *checked)))


Canonicalizer = Callable[[Function], Function]
"""Rewrites the IR of a region, and in particular delinearizes it, before its parameters are derived."""

_DISPATCH = Dispatch(evaluate_constant, evaluate_at_entry, lower_compound_literal, lower_call, lower_loop)


def translate_region(
    file: PreprocessedFile,
    marked_region: MarkedRegion,
    site: ast_queries.RegionSite,
    math: MathMode,
    canonicalize: Canonicalizer,
) -> Region:
    """Translate `marked_region` to IR. Raise `UnsupportedError` if it contains an unsupported construct."""
    context = Context(file, site, _DISPATCH)
    lower_statements(context, site.statements)
    interface, declared = context.interface, _find_live_out_declarations(context, site)
    modified_pointers = (
        variable
        for variable in interface.variables
        if variable.var is None and context.static_values.get(variable, variable.initial) != variable.initial
    )
    pointers = tuple(
        _lower_live_out_pointer(context, variable, site)
        for variable in modified_pointers
        if _is_live_out(variable, site)
    )
    scalars = {variable.var: variable for variable in interface.variables if variable.var}
    block = _inline_callees(context, site.function.decl.name)
    if "char" in interface.types.values():
        interface.entry_conditions[context.target.get_char_test()] = None
    interface.entry_conditions[f"sizeof(long) == {context.target.long_bits // 8}"] = None
    assigned = get_effects(*block).writes
    live_out = {var for var, variable in scalars.items() if var in assigned and _is_live_out(variable, site)}
    live_out |= {variable.var for variable in declared if variable.var in assigned and variable.var}
    live_out |= {
        component.var for pointer in pointers for component in (pointer.base_index, pointer.offset) if component.var
    }
    entry = [
        Assign(var, variable.initial.expr) for var, variable in scalars.items() if isinstance(variable.initial, Number)
    ]
    _check_lifetimes(context, block, set())
    assumed_values = _propagate_constants(interface.assumed_values)
    body = eliminate_dead_scalars(substitute_block((*entry, *block), assumed_values), live_out)
    live_in = compute_live_before(body, frozenset(live_out))
    buffers = [array.buffer for array in interface.arrays.values()]
    params: tuple[Var | Buffer, ...] = (*interface.arguments, *(var for var in scalars if var in live_in), *buffers)
    all_guards = [*(op("eq", var, value) for var, value in assumed_values.items()), *context.guards]
    guards = tuple(guard for guard in dict.fromkeys(all_guards) if guard is not TRUE)
    name, location = site.function.decl.name, file.source.get_location(marked_region.span.start)
    function = Function(
        name,
        params,
        body,
        guards,
        frozendict(interface.likely_values),
        math,
        live_out=frozenset(live_out),
        location=location,
    )
    function = canonicalize(function)
    function = _promote_views_to_parameters(context, function)
    function = _rebase_negative_subscripts(context, function)
    function = _remove_unused_parameters(function, interface)
    return Region(function, interface, compute_footprint(function, interface), declared, pointers, marked_region, file)


def _inline_callees(context: Context, name: str) -> Block:
    """Return the statements of the region in the function `name`, without calls: the footprint needs every access."""
    function = Function(name, (), tuple(context.block), module=Module(tuple(context.callees.values())))
    return inline_calls(function, context.resolver.generate_name).body


def _check_lifetimes(context: Context, block: Block, live_buffers: set[Buffer]) -> None:
    """Reject a use of `malloc` memory after the block that allocates it, where the IR frees it."""
    external_buffers = {array.buffer for array in context.interface.arrays.values()}
    for stmt in block:
        live_buffers = live_buffers | {stmt.buffer} if isinstance(stmt, Alloc) else live_buffers
        for load, _ in walk_accesses(stmt, LoopScope()):
            if load.buffer not in live_buffers and load.buffer not in external_buffers:
                construct = f"`{get_base_name(load.buffer.name)}`, which is used after the block that allocates it"
                raise create_unsupported_error(stmt.location, construct, "allocate it before the region")
        for inner in get_child_blocks(stmt):
            _check_lifetimes(context, inner, live_buffers)


def has_modular_subscript(function: Function) -> bool:
    """Return whether a subscript has the form `(i + 1) % n`, which the simplifier makes piecewise affine."""
    subscript_nodes = collect_nodes(*(index for load in collect_access_scopes(function.body) for index in load.index))
    return any(
        isinstance(node, Op) and node.name in ("mod", "truncmod") and not isinstance(node.args[1], Const)
        for node in subscript_nodes
    )


def _propagate_constants(assumed_values: dict[Var, Expr]) -> dict[Var, Expr]:
    constants = {var: value for var, value in assumed_values.items() if isinstance(value, Const)}
    return {var: substitute_expr(value, constants) for var, value in assumed_values.items()}


def _is_live_out(variable: Variable, site: ast_queries.RegionSite) -> bool:
    return variable.may_escape or site.is_live_out(variable.name)


def _lower_live_out_pointer(context: Context, variable: Variable, site: ast_queries.RegionSite) -> LiveOutPointer:
    bases: list[str] = []

    def decompose_pointer(value: Value | None) -> tuple[Expr, Expr]:
        if isinstance(value, ConditionalPointer):
            pairs = zip(decompose_pointer(value.then), decompose_pointer(value.otherwise), strict=True)
            base_index, offset = (a if a is b else op("select", value.condition, a, b) for a, b in pairs)
            return base_index, offset
        if (
            not isinstance(value, Address)
            or not isinstance(value.lvalue.base, MemoryOrigin)
            or len(value.lvalue.subscripts) > 1
        ):
            construct = f"the assignment to the pointer `{variable.name}`, which is used after the region"
            raise context.create_error(site.statements[0], construct, "work on a copy of the pointer")
        bases.append(f"&{value.lvalue.format_expression()}")
        return const(len(bases) - 1), value.offset

    components = []
    for suffix, value in zip(("base_index", "offset"), decompose_pointer(context.static_values[variable]), strict=True):
        name, ctype = f"{variable.name}_{suffix}", context.target.get_integer_type("long long")
        components.append(
            Variable(name, ctype, Var(context.resolver.generate_name(name), ctype.type), is_register=True)
        )
        context.assign_variable(components[-1], wrap_index(ctype, value))
    return LiveOutPointer(variable, tuple(bases), *components)


def _find_live_out_declarations(context: Context, site: ast_queries.RegionSite) -> tuple[Variable, ...]:
    declared_scalars = []
    for node in site.statements:
        if isinstance(node, c_ast.Decl | c_ast.Typedef) and site.is_referenced_after(node.name):
            entity = context.resolver.locals[node.name]
            if not isinstance(entity, Variable) or not isinstance(entity.ctype, Scalar):
                raise context.create_error(
                    node, f"`{node.name}`, which is used after the region", "declare it before the region"
                )
            declared_scalars.append(entity)
    return tuple(declared_scalars)


def _promote_views_to_parameters(context: Context, function: Function) -> Function:
    """Replace each flat array parameter that is accessed only through one delinearized view with that view."""
    interface = context.interface
    binds = [stmt for stmt in function.body if isinstance(stmt, Bind)]
    directly_accessed = get_effects(*(stmt for stmt in function.body if not isinstance(stmt, Bind))).symbols
    replacements: dict[Buffer, Buffer] = {}
    for text, array in interface.arrays.items():
        views = [bind for bind in binds if bind.source is array.buffer]
        if len(views) == 1 and array.buffer not in directly_accessed and len(array.buffer.shape) == 1:
            view = views[0].buffer
            row_count = Var(context.resolver.generate_name(f"{get_base_name(view.name)}_rows"), INT)
            parameter = Buffer(array.buffer.name, view.type, (row_count, *view.shape[1:]), view.strides)
            interface.arrays[text] = replace(array, buffer=parameter, offset=views[0].offset)
            replacements |= {view: parameter, array.buffer: parameter}
    body = tuple(stmt for stmt in function.body if not (isinstance(stmt, Bind) and stmt.buffer in replacements))
    params = tuple(replacements.get(param, param) if isinstance(param, Buffer) else param for param in function.params)
    return replace(function, params=params, body=replace_buffers(body, replacements))


def _rebase_negative_subscripts(context: Context, function: Function) -> Function:
    """Shift each buffer whose first subscript may be negative so that its minimum subscript is 0."""
    interface = context.interface
    uses = collect_access_scopes(function.body)
    for text, array in interface.arrays.items():
        buffer = array.buffer
        leading_subscripts = [(load.index[0], scope) for load in uses if load.buffer is buffer for scope in uses[load]]
        if (
            buffer.shape[0] in interface.arguments
            or buffer in _get_viewed_buffers(function)
            or array.origin.is_table
            or not leading_subscripts
        ):
            continue
        try:
            minimum, _ = context.ranges.compute_min_max(leading_subscripts)
        except NotAffineError:
            continue
        if context.ranges.synthesize_guard(op("le", 0, minimum), LoopScope()) is None:
            function = replace(
                function, body=redirect_accesses(function.body, {buffer: partial(_load_shifted, buffer, minimum)})
            )
            interface.arrays[text] = replace(array, offset=array.offset + minimum * buffer.strides[0])
    return function


def _get_viewed_buffers(function: Function) -> set[Buffer]:
    return {stmt.source for stmt in function.body if isinstance(stmt, Bind)}


def _load_shifted(buffer: Buffer, minimum: Expr, index: tuple[Expr, ...]) -> Expr:
    return buffer[(index[0] - minimum, *index[1:])]


def _remove_unused_parameters(function: Function, interface: Interface) -> Function:
    offsets = (array.offset for array in interface.arrays.values())
    used = get_effects(*function.body).symbols.union(*map(collect_symbols, (*function.guards, *offsets)))
    buffers = [param for param in function.params if isinstance(param, Buffer) and param in used]
    layout_variables = collect_variables(*(axis for buffer in buffers for axis in (*buffer.shape, *buffer.strides)))
    params = tuple(param for param in function.params if param in used or param in layout_variables)
    sizes = [var for var in (*params, *layout_variables) if isinstance(var, Var) and var.type.kind == "z"]
    return replace(
        function, params=params, hints=frozendict({var: function.hints.get(var, DEFAULT_SIZE_HINT) for var in sizes})
    )

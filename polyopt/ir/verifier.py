"""Verify the typing and scoping rules of the IR."""

from collections.abc import Sequence, Set

from polyopt.ir.contraction import Contraction
from polyopt.ir.effects import Symbol, collect_loaded_buffers, get_effects, may_raise
from polyopt.ir.expr import Buffer, Expr, Load, Op, Var
from polyopt.ir.gpu import (
    INDEX_VARIABLES,
    Atomic,
    Barrier,
    Discard,
    GpuKernel,
    IfShufflesSupported,
    Launch,
    OnHost,
    SharedAlloc,
    Shuffle,
)
from polyopt.ir.ops import OPERATIONS, VECTOR_STORES, OperandKind
from polyopt.ir.printer import format_statement
from polyopt.ir.stmt import (
    Alloc,
    Assign,
    Bind,
    Block,
    Call,
    Check,
    For,
    Function,
    If,
    MapZeroPages,
    Module,
    Return,
    Stmt,
    VectorStore,
    While,
)
from polyopt.ir.traversal import (
    collect_calls,
    collect_nodes,
    collect_variables,
    get_child_blocks,
    get_operands,
    walk_statements,
)
from polyopt.ir.types import BOOL, I64, INT, Type

_DEVICE_ONLY_STATEMENTS = (Atomic, Barrier, IfShufflesSupported, SharedAlloc, Shuffle)
_HOST_ONLY_STATEMENTS = (Bind, Call, Check, Discard, MapZeroPages, OnHost, Return)


def verify_function(function: Function, predefined: Set[Symbol] = frozenset()) -> None:
    """Raise an `AssertionError` that names the first invalid statement of `function` or its module, if there is one.

    `predefined` holds the symbols that `function` may use without defining them.
    """
    module = function.module
    assert len(module.functions_by_name) == len(module.functions), "two functions of the module have the same name"
    for callee in module.functions:
        if error := _find_callee_error(callee):
            raise AssertionError(f"the callee {callee.name} {error}")
    for caller in (function, *module.functions):
        for call in collect_calls(caller.body):
            if error := _find_call_error(call, caller, module):
                raise AssertionError(f"{error} in `{format_statement(call)}`")
    _verify_body(function, predefined)
    for callee in module.functions:
        _verify_body(callee, frozenset())


def _find_callee_error(callee: Function) -> str | None:
    if callee.guards or callee.live_out or callee.module.functions:
        return "has guards, live-out scalars or a module"
    for stmt in walk_statements(callee.body):
        if isinstance(stmt, Bind) and stmt.buffer in callee.params:
            return f"binds its parameter {stmt.buffer.name}"
        if isinstance(stmt, Return) and not all(isinstance(value, Expr) for value in stmt.values):
            return "returns an array"
    return None


def _find_call_error(call: Call, caller: Function, module: Module) -> str | None:
    callee = module.functions_by_name.get(call.callee)
    if callee is None:
        return f"{call.callee} is not in the module"
    if isinstance(call, Launch) != isinstance(callee, GpuKernel):
        return "the callee must be a kernel if and only if the call is a launch"
    if len(call.arguments) != len(callee.params):
        return f"{len(call.arguments)} arguments for {len(callee.params)} parameters"
    for param, argument in zip(callee.params, call.arguments, strict=True):
        expected, actual = _describe_type(param, callee), _describe_type(argument, caller)
        if actual != expected:
            return f"the argument for {param.name} has type {actual}, expected {expected}"
    if len(set(call.results)) != len(call.results):
        return "a variable receives two results"
    result_types = [result.type for result in call.results]
    for stmt in walk_statements(callee.body):
        if isinstance(stmt, Return) and [v.type for v in stmt.values if isinstance(v, Expr)] != result_types:
            return f"the results do not match the types of `{format_statement(stmt)}`"
    return _find_summary_error(call, callee)


def _describe_type(value: Expr | Buffer, function: Function) -> str:
    if isinstance(value, Expr):
        return str(value.type)
    return f"{value.type} array of rank {len(value.shape)}{' (unaligned)' if value in function.unaligned else ''}"


def _find_summary_error(call: Call, callee: Function) -> str | None:
    """Compare the summary of `call` with the effects of `callee`. Accesses through a `Bind` are not followed."""
    if call.summary is None:
        return None
    loaded, written = collect_loaded_buffers(callee.body), get_effects(*callee.body).writes
    for index, param in enumerate(callee.params):
        if param in loaded and index not in call.summary.reads:
            return f"the summary omits the read of {param.name}"
        if isinstance(param, Buffer) and param in written and index not in call.summary.writes:
            return f"the summary omits the write to {param.name}"
    return "the summary omits an exception" if may_raise(callee.body) and not call.may_raise else None


def _verify_body(function: Function, predefined: Set[Symbol]) -> None:
    all_statements = list(walk_statements(function.body))
    is_kernel = isinstance(function, GpuKernel)
    for stmt in all_statements:
        if isinstance(stmt, _HOST_ONLY_STATEMENTS if is_kernel else _DEVICE_ONLY_STATEMENTS):
            raise AssertionError(f"`{format_statement(stmt)}` is invalid {'in' if is_kernel else 'outside'} a kernel")
    visible: set[Symbol] = {*function.params, *predefined}
    visible |= {
        var for p in function.params if isinstance(p, Buffer) for var in collect_variables(*p.shape, *p.strides)
    }
    visible |= {s.buffer for s in all_statements if isinstance(s, Bind)}
    visible |= {s.target for s in all_statements if isinstance(s, Assign) and isinstance(s.target, Var)}
    visible |= {result for call in collect_calls(function.body) for result in call.results}
    visible |= {s.target for s in all_statements if isinstance(s, Shuffle)}
    visible |= {s.result for s in all_statements if isinstance(s, MapZeroPages)}
    visible.update(INDEX_VARIABLES if is_kernel else ())
    symbols = visible | get_effects(*function.body).symbols
    assert len({symbol.name for symbol in symbols}) == len(symbols), "two distinct symbols have the same name"
    _verify_block(function.body, visible, frozenset())
    for math_function in function.math_functions:
        verify_function(math_function)


def _verify_block(block: Block, outer: set[Symbol], loop_variables: frozenset[Var]) -> None:
    visible = set(outer)
    for stmt in block:
        if error := _find_statement_error(stmt, visible, loop_variables):
            raise AssertionError(f"{error} in `{format_statement(stmt)}`")
        if isinstance(stmt, Alloc | SharedAlloc):
            visible.add(stmt.buffer)
        defined_variables = {stmt.var} if isinstance(stmt, For) else set()
        for inner in get_child_blocks(stmt):
            _verify_block(inner, visible | defined_variables, loop_variables | defined_variables)


def _find_statement_error(stmt: Stmt, visible: set[Symbol], loop_variables: frozenset[Var]) -> str | None:
    match stmt:
        case Assign(target, value) | Atomic(target, value) | Shuffle(target, value) if target.type != value.type:
            return f"value of type {value.type} assigned to a target of type {target.type}"
        case Assign(Var() as var) | For(var) if var in loop_variables:
            return f"loop variable {var} is reassigned"
        case For(var, start, stop, _, step) if {var.type, start.type, stop.type} != {INT} or not step:
            return "loop variable and bounds must have type int, and step must be nonzero"
        case If(condition) | While(condition) | Check(condition) if condition.type != BOOL:
            return f"condition has type {condition.type}, expected bool"
        case Contraction():
            return _find_contraction_error(stmt, visible)
        case Call(results=results) if not loop_variables.isdisjoint(results):
            return "a loop variable receives a result"
        case Call() | Discard() | MapZeroPages() if undefined := get_effects(stmt).symbols - visible:
            return f"{min(symbol.name for symbol in undefined)} is undefined"
        case Launch(block_count=block_count) if block_count.type != INT:
            return f"block count has type {block_count.type}, expected int"
        case VectorStore(operation, mask, base, value, addressing):
            signature: tuple[OperandKind, ...] = ("mask", "base", "vector", *VECTOR_STORES[operation])
            if not _matches_signature((mask, base, value, *addressing), signature, value.type):
                return f"the operands must be ({', '.join(signature)}), with equal lane counts"
            return _find_operand_error((*get_operands(stmt), base), visible)
    targets = (stmt.target,) if isinstance(stmt, Assign | Atomic) else ()
    return _find_operand_error((*get_operands(stmt), *targets), visible)


def _find_operand_error(operands: Sequence[Expr], visible: set[Symbol]) -> str | None:
    errors = (_find_node_error(node, visible) for node in collect_nodes(*operands))
    return next(filter(None, errors), None)


def _find_contraction_error(contraction: Contraction, visible: set[Symbol]) -> str | None:
    """Check the fields of `contraction` other than `body`, which is verified as a child block."""
    loops = (*contraction.batch, *contraction.rows, *contraction.columns, *contraction.reduction)
    if not (contraction.rows and contraction.columns and contraction.reduction):
        return "a contraction needs a row, a column and a reduction loop"
    if len(loops) != len(contraction.domain.box) or set(loops) != contraction.domain.box.keys():
        return "each loop of the domain must have exactly one role"
    if not set(collect_variables(*contraction.left)).isdisjoint(contraction.columns):
        return "a left operand depends on a column loop"
    if not set(collect_variables(*contraction.right)).isdisjoint(contraction.rows):
        return "a right operand depends on a row loop"
    if len(contraction.initial_values) not in (0, len(contraction.updates)):
        return f"{len(contraction.initial_values)} initial values for {len(contraction.updates)} updates"
    targets = [update.target for update in contraction.updates]
    values = [*(update.operand for update in contraction.updates), *contraction.initial_values]
    if any(value.type != contraction.accumulator_type for value in (*targets, *values)):
        return f"targets, update operands and initial values must have type {contraction.accumulator_type}"
    scalars = [target for target in targets if isinstance(target, Var)]
    if scalars and not contraction.initial_values:
        return f"the scalar target {scalars[0]} has no initial value"
    defined = {*visible, *loops, *scalars}
    return next(filter(None, (_find_node_error(node, defined) for node in collect_nodes(*targets, *values))), None)


def _find_node_error(node: Expr, visible: set[Symbol]) -> str | None:
    match node:
        case Var() if node not in visible:
            return f"{node} is undefined"
        case Load(buffer) if buffer not in visible:
            return f"{buffer.name} is undefined"
        case Load(buffer, index) if len(index) != len(buffer.shape) or any(i.type != INT for i in index):
            return f"{node} must have {len(buffer.shape)} subscripts of type int"
        case Op(name, args) if OPERATIONS[name].signature:
            signature = OPERATIONS[name].signature
            if not _matches_signature(args, signature, node.type if node.type.vector else args[0].type):
                return f"the operands of {node} must be ({', '.join(signature)}), with equal lane counts"
        case Op("select", (condition, _, _)) if condition.type not in (BOOL, node.type.with_kind("b")):
            return f"the condition of {node} must be a bool, or a mask with the lane count of the arms"
        case Op(name, args):
            value_operands = args[1:] if name == "select" else args
            if len(args) != OPERATIONS[name].arity or len({operand.type for operand in value_operands}) > 1:
                return f"{node} must have {OPERATIONS[name].arity} operands of matching types"
    return None


def _matches_signature(operands: Sequence[Expr], signature: Sequence[OperandKind], vector_type: Type) -> bool:
    """Return whether `operands` have the kinds in `signature`, for an operation on vectors of `vector_type`."""
    index_type = I64.to_vector()
    kinds = list(signature)
    if kinds[-1] == "indices":
        kinds[-1:] = [kinds[-1]] * (vector_type.min_lanes // index_type.min_lanes)

    def has_kind(operand: Expr, kind: OperandKind) -> bool:
        match kind:
            case "mask":
                return operand.type == vector_type.with_kind("b")
            case "base":
                return isinstance(operand, Load) and not operand.type.vector
            case "vector":
                return operand.type.vector
            case "int":
                return operand.type == INT
            case "indices":
                return operand.type == index_type

    return vector_type.vector and len(operands) == len(kinds) and all(map(has_kind, operands, kinds, strict=True))

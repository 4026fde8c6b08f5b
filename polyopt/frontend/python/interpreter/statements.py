"""Lower Python statements. Lowering continues after an unsupported statement, so that all of them are reported."""

import ast
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from polyopt import ir
from polyopt.errors import UnsupportedConstruct
from polyopt.frontend.python.interpreter import branches, calls, expressions, loops, return_raise
from polyopt.frontend.python.interpreter.conditions import lower_condition
from polyopt.frontend.python.interpreter.frame import RESULT, Frame, IncomingPath, JoinPoint, LoopTargets
from polyopt.frontend.python.interpreter.liveness import find_assigned_names
from polyopt.frontend.python.library.arguments import to_extents
from polyopt.frontend.python.semantics import advanced_indexing, arrays, basic_indexing, sequences, ufuncs, views
from polyopt.frontend.python.symbolic.exceptions import LoweringError, PoisonedOperandError, UnreachableCode
from polyopt.frontend.python.symbolic.values import (
    ArrayView,
    ExternalObject,
    LazyArray,
    ListValue,
    MaskSelection,
    NumericValue,
    Poison,
    UnsupportedValue,
    Value,
    describe_value,
    iter_lists,
    reject_iterator,
)
from polyopt.ir import BOOL, TRUE
from polyopt.support.compile_lock import is_env_flag_set
from polyopt.support.unpatched_modules import np

_MOVE_OUT_ADVICE = "move it out of the compiled function"
_REWRITES = {
    ast.Try: ("a try statement", "test for the condition with an if statement"),
    ast.With: ("a with statement", "put it around the call of the compiled function"),
    ast.Import: ("an import", "import at the top of the module"),
    ast.ImportFrom: ("an import", "import at the top of the module"),
    ast.Match: ("a match statement", "use if and elif"),
    ast.Nonlocal: ("a nonlocal statement", "return the new value"),
    ast.ClassDef: ("a class definition", _MOVE_OUT_ADVICE),
}
_NESTING_DEPTH_ERROR = LoweringError("a statement that is nested this deeply", "split it into several")


class Interpreter(Frame):
    """The abstract interpreter: a `Frame` that emits IR for the statements that it executes."""

    def evaluate_expression(self, node: ast.expr) -> Value:
        return expressions.evaluate_expression(self, node)

    def execute_block(self, block: Sequence[ast.stmt]) -> bool:
        cx = self.cx
        for stmt in block:
            self.statement, cx.location = stmt, self.get_location(stmt)
            env, jump_count = dict(self.env), len(self.jumps)
            try:
                live = self.code.liveness.after.get(stmt, self.code.locals)
                if not branches.split_by_type(self, partial(self._execute_statement, stmt), live, self.get_site(stmt)):
                    return False
            except UnreachableCode:
                return False
            except (LoweringError, PoisonedOperandError, RecursionError) as error:
                if isinstance(error, RecursionError) and is_env_flag_set("POLYOPT_DEBUG"):
                    raise
                failure = _NESTING_DEPTH_ERROR if isinstance(error, RecursionError) else error
                if isinstance(failure, LoweringError):
                    self.blockers.append(
                        UnsupportedConstruct(self.get_location(stmt), failure.construct, failure.rewrite, cx.callers)
                    )
                self.env = env | dict.fromkeys(find_assigned_names(stmt), Poison())
                self._collect_nested_blockers(stmt)
                del self.jumps[jump_count:]
        return True

    def _collect_nested_blockers(self, stmt: ast.stmt) -> None:
        """Record the unsupported constructs inside the compound statement `stmt`, which itself failed to lower."""
        if not isinstance(stmt, ast.If | ast.For | ast.While):
            return
        env, carried, result = self.env, self.carried, self.return_target
        is_loop = not isinstance(stmt, ast.If)
        if is_loop:
            self.loops.append(LoopTargets(JoinPoint(), lambda: None, unrolled=True))
        self.carried, self.return_target = {}, JoinPoint()
        for block in (stmt.body, stmt.orelse):
            self.env = dict(env)
            with self.cx.emit_into([]):
                self.execute_block(block)
        if is_loop:
            self.loops.pop()
        self.env, self.carried, self.return_target = env, carried, result

    def _execute_statement(self, stmt: ast.stmt) -> bool:
        match stmt:
            case ast.Assign(targets, value):
                self._assign_all(targets, self.evaluate_expression(value))
            case ast.AnnAssign(target, _, value):
                if value:
                    self._assign_all([target], self.evaluate_expression(value))
            case ast.AugAssign(target, operator, value):
                self._lower_augmented_assignment(target, operator, value)
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [item], [])) if self._is_unaliased_list(
                name
            ):
                added = arrays.materialize_value(self.cx, self.evaluate_expression(item))
                items = self.env[name]
                assert isinstance(items, ListValue)
                self.env[name] = ListValue((*items, added), items.identity)
            case ast.Expr(value):
                self.evaluate_expression(value)
            case ast.If(test, then, otherwise):
                return self._lower_if(
                    stmt, test, lambda: self.execute_block(then), lambda: self.execute_block(otherwise)
                )
            case ast.For():
                return loops.lower_for(self, stmt)
            case ast.While():
                return loops.lower_while(self, stmt)
            case ast.Break() | ast.Continue() | ast.Return():
                self._lower_jump(stmt)
                return False
            case ast.Raise(exception, None) if exception:
                return_raise.raise_exception(self, exception)
            case ast.Assert(test, message) if not sys.flags.optimize:
                failure = partial(return_raise.raise_error, self, AssertionError, [message] if message else [])
                return self._lower_if(stmt, test, lambda: True, failure)
            case ast.FunctionDef(name):
                self.env[name] = calls.define_nested_function(self, stmt)
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                for name in find_assigned_names(stmt):
                    expressions.lookup_variable(self, name)
                    del self.env[name]
            case ast.With([item], body) if self._is_ignoring_errstate(item):
                return self.execute_block(body)
            case ast.Import(names) if all(alias.name in ("math", "cmath", "numpy") for alias in names):
                self.env |= {alias.asname or alias.name: self.inputs.import_module(alias.name) for alias in names}
            case ast.TypeAlias(ast.Name(name)):
                self.env[name] = UnsupportedValue(
                    LoweringError(f"the type alias `{name}` as a value", _MOVE_OUT_ADVICE)
                )
            case ast.Pass() | ast.Assert() | ast.Global():
                pass
            case _:
                raise LoweringError(
                    *_REWRITES.get(type(stmt), (f"the statement `{ast.unparse(stmt)[:40]}`", _MOVE_OUT_ADVICE))
                )
        return True

    def _is_unaliased_list(self, name: str) -> bool:
        """Return whether `name` holds a list that compiled code created and that has no other reference."""
        others = [value for other, value in self.env.items() if other != name]
        others += [value for frame in self.iterate_callers() for value in (*frame.env.values(), *frame.temporaries)]
        list_value = self.env.get(name)
        if not isinstance(list_value, ListValue) or list_value.identity is None:
            return False
        other_lists = iter_lists((*others, *self.temporaries))
        return not any(
            len(other) == len(list_value) and other.identity in (None, list_value.identity) for other in other_lists
        )

    def _lower_if(self, stmt: ast.stmt, test: ast.expr, then: branches.Action, otherwise: branches.Action) -> bool:
        live = self.code.liveness.after[stmt]
        return branches.lower_branch(self, lower_condition(self, test), then, otherwise, live, self.get_site(stmt))

    def _is_ignoring_errstate(self, item: ast.withitem) -> bool:
        """Return whether `item` is an `np.errstate` that only ignores errors. Compiled code issues no such warnings."""
        match item:
            case ast.withitem(ast.Call(manager, [], options), None) if self.evaluate_expression(manager) is np.errstate:
                return all(self.evaluate_expression(option.value) == "ignore" for option in options)
        return False

    def _lower_jump(self, stmt: ast.Break | ast.Continue | ast.Return) -> None:
        cx = self.cx
        if isinstance(stmt, ast.Break):
            return self.loops[-1].emit_break()
        if isinstance(stmt, ast.Continue):
            return branches.emit_jump(self, self.loops[-1].continue_target, self.env)
        value = self.evaluate_expression(stmt.value) if stmt.value else None
        reject_iterator(value)
        if self.return_target is None:
            return return_raise.emit_return(self.inputs, value)
        if not loops.is_in_runtime_loop(self):
            return branches.emit_jump(self, self.return_target, self.env | {RESULT: value})
        self.return_target.flag = self.return_target.flag or cx.create_variable("_returned", BOOL)
        self.return_target.incoming_paths.append(IncomingPath(cx.create_insertion_point(), {RESULT: value}))
        cx.emit_assign(self.return_target.flag, TRUE)
        return cx.emit_statement(ir.Break)

    def _assign_all(self, targets: Sequence[ast.expr], value: Value) -> None:
        if len(targets) > 1:
            value = arrays.materialize_value(self.cx, value)
        for target in targets:
            self.assign_target(target, value)

    def assign_target(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self._check_local(name)
                self.bind_variable(name, value)
            case ast.Tuple(items) | ast.List(items):
                self._unpack_sequence(items, value)
            case ast.Subscript(owner, key):
                preserved = [value]
                with expressions.preserve_values(self, preserved):
                    indexed = self._index_target(*expressions.evaluate_in_order(self, (owner, key)))
                advanced_indexing.store_subscript(self.cx, indexed, preserved[0])
            case ast.Attribute(owner, name):
                self._set_attribute(self.evaluate_expression(owner), name, value)
            case _:
                raise LoweringError(f"an assignment to `{ast.unparse(target)}`")

    def _check_local(self, name: str) -> None:
        is_global = any(isinstance(node, ast.Global) and name in node.names for node in self.code.tree.body)
        if is_global or (name not in self.code.locals and name in find_assigned_names(*self.code.tree.body)):
            raise LoweringError(f"an assignment to the global variable `{name}`", "return the new value")

    def _unpack_sequence(self, targets: Sequence[ast.expr], value: Value) -> None:
        star = next((position for position, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        items = list(sequences.unpack_items(self.cx, value, len(targets) if star is None else None))
        if star is not None:
            if (extra := len(items) - len(targets) + 1) < 0:
                self.cx.emit_raise(ValueError, "not enough values to unpack")
            items[star : star + extra] = [ListValue(items[star : star + extra])]
        names = [getattr(target, "id", "_t") for target in targets]
        items = [arrays.materialize_value(self.cx, item, name) for item, name in zip(items, names, strict=True)]
        for target, item in zip(targets, items, strict=True):
            self.assign_target(target.value if isinstance(target, ast.Starred) else target, item)

    def _index_target(self, owner: Value, key: Value) -> basic_indexing.ParsedSubscript:
        if not isinstance(owner, ArrayView | LazyArray | MaskSelection):
            raise LoweringError(f"an assignment to an item of {describe_value(owner)}", "use an array")
        return basic_indexing.apply_basic_indexing(self.cx, arrays.to_view(self.cx, owner), key)

    def _set_attribute(self, owner: Value, name: str, value: Value) -> None:
        cx = self.cx
        if isinstance(owner, ArrayView) and name in ("real", "imag") and owner.dtype.kind == "c":
            return arrays.store_array(cx, views.get_complex_component(owner, name == "imag"), value)
        if not (
            isinstance(owner, ArrayView) and name == "shape" and owner.buffer in cx.buffers.allocated and not self.loops
        ):
            rewrite = (
                "update an array in place, as in `x.a[:] = ...`" if isinstance(owner, ExternalObject) else "use reshape"
            )
            raise LoweringError(f"an assignment to the attribute `{name}`", rewrite)
        if (
            self.caller
            or views.is_contiguous(cx, owner) is not TRUE
            or any(isinstance(v, tuple) and owner in v for v in self.env.values())
        ):
            raise LoweringError("an assignment to the attribute `shape`", "use reshape")
        reshaped = views.reshape_array(cx, owner, views.infer_shape(cx, owner.shape, to_extents(cx, value)))
        reshaped = replace(reshaped, identity=owner.identity)
        self.env = {
            name: reshaped if getattr(v, "identity", None) is owner.identity else v for name, v in self.env.items()
        }
        return None

    def _lower_augmented_assignment(self, target: ast.expr, operator: ast.operator, operand: ast.expr) -> None:
        """Lower `target op= operand`. An array is updated in place, and any other target is rebound."""
        cx, indexed = self.cx, None
        if isinstance(target, ast.Subscript):
            owner, key = expressions.evaluate_in_order(self, (target.value, target.slice))
            has_call = any(isinstance(node, ast.Call) for node in ast.walk(operand))
            indexed = self._index_target(owner, arrays.materialize_value(cx, key) if has_call else key)
        old = [advanced_indexing.load_subscript(cx, indexed) if indexed else self.evaluate_expression(target)]
        if isinstance(old[0], ListValue):
            raise LoweringError("a list that is changed", "use a tuple or an array")
        with expressions.preserve_values(self, old):
            value = self.evaluate_expression(operand)
        result = expressions.apply_binary_operator(self, operator, old[0], value)
        if indexed and indexed.index_arrays:
            assert isinstance(result, NumericValue)
            ufuncs.check_output_cast(cx, result.dtype, indexed.view.dtype)
            advanced_indexing.store_subscript(cx, indexed, result)
        elif isinstance(old[0], ArrayView | MaskSelection):
            ufuncs.store_output(cx, result, old[0])
        elif indexed:
            advanced_indexing.store_subscript(cx, indexed, result)
        else:
            self.assign_target(target, result)

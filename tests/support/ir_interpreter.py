"""A reference interpreter for the IR, used to compare a function before and after a transformation."""

import math

import numpy as np

from polyopt.ir import (
    INT,
    Alloc,
    Assign,
    Bind,
    Break,
    Buffer,
    Call,
    Check,
    Const,
    Declare,
    For,
    If,
    Load,
    Module,
    Op,
    Return,
    ReturnedView,
    Var,
    While,
    const,
)  # fmt: skip
from polyopt.ir.evaluate import evaluate_operation


class UndefinedBehaviorError(Exception):
    """The function violates a precondition of the IR for these arguments."""


class _LoopBreak(Exception):
    pass


class FunctionExit(Exception):
    pass


def interpret_ir(function, *args):
    """Return the outcome of `function(*args)` and its final arrays, as text. Inputs are C-contiguous and unmodified."""
    state = InterpreterState(function.module)
    arrays = []
    for param, arg in zip(function.params, args, strict=True):
        if isinstance(param, Buffer):
            arrays.append(arg.ravel().tolist())
            state.memory[param] = arrays[-1], 0
            state.scalars.update((e, n) for e, n in zip(param.shape, arg.shape, strict=True) if isinstance(e, Var))
        else:
            state.scalars[param] = arg
    try:
        state.execute_block(function.body)
        outcome = ()
    except FunctionExit as stop:
        outcome = stop.args[0]
    return repr((outcome, arrays))


class InterpreterState:
    def __init__(self, module=None):
        self.module = module or Module()
        self.scalars, self.memory = {}, {}

    def resolve_address(self, load):
        elements, offset = self.memory[load.buffer]
        for index, extent, stride in zip(load.index, load.buffer.shape, load.buffer.strides, strict=True):
            if not 0 <= (position := self.evaluate_expression(index)) < self.evaluate_expression(extent):
                raise UndefinedBehaviorError(f"{load} is out of range")
            offset += position * self.evaluate_expression(stride)
        return elements, offset

    def evaluate_expression(self, node):
        match node:
            case Const(value):
                return value
            case Var():
                return self.scalars.get(node, const(77, node.type).value)
            case Load():
                elements, offset = self.resolve_address(node)
                return elements[offset]
            case Op("select", (condition, a, b)):
                return self.evaluate_expression(a if self.evaluate_expression(condition) else b)
        result = evaluate_operation(
            node.name, tuple(Const(self.evaluate_expression(arg), arg.type) for arg in node.args), node.type
        )
        if result is None or (node.type == INT and abs(result.value) > 2**63):
            raise UndefinedBehaviorError(f"{node} has no value")
        return result.value

    def evaluate_result(self, value):
        if not isinstance(value, ReturnedView):
            return self.evaluate_expression(value)
        elements, offset = self.memory[value.buffer]
        strides = [self.evaluate_expression(stride) for stride in value.strides]
        indices = np.ndindex(*map(self.evaluate_expression, value.shape))
        return [
            elements[offset + self.evaluate_expression(value.offset) + int(np.dot(index, strides))] for index in indices
        ]

    def execute_block(self, block):
        for stmt in block:
            match stmt:
                case Assign(Load() as target, value):
                    elements, offset = self.resolve_address(target)
                    elements[offset] = self.evaluate_expression(value)
                case Assign(var, value):
                    self.scalars[var] = self.evaluate_expression(value)
                case Declare(var):
                    self.scalars.pop(var, None)
                case Alloc(buffer):
                    self.memory[buffer] = (
                        [const(55, buffer.type).value] * math.prod(map(self.evaluate_expression, buffer.shape)),
                        0,
                    )
                case Bind(buffer, source, offset):
                    self.memory[buffer] = (
                        self.memory[source][0],
                        self.memory[source][1] + self.evaluate_expression(offset),
                    )
                case If(condition, then, otherwise):
                    self.execute_block(then if self.evaluate_expression(condition) else otherwise)
                case For() | While():
                    try:
                        self.execute_loop(stmt)
                    except _LoopBreak:
                        continue
                case Break():
                    raise _LoopBreak
                case Check(condition, error) if not self.evaluate_expression(condition):
                    raise FunctionExit(error)
                case Return(values):
                    raise FunctionExit([self.evaluate_result(value) for value in values])
                case Call():
                    self.execute_call(stmt)

    def execute_call(self, call):
        callee, frame = self.module.functions_by_name[call.callee], InterpreterState(self.module)
        for param, argument in zip(callee.params, call.arguments, strict=True):
            if isinstance(param, Buffer):
                frame.memory[param] = self.memory[argument]
                for entry, value in zip(param.shape + param.strides, argument.shape + argument.strides, strict=True):
                    frame.scalars.setdefault(entry, self.evaluate_expression(value))
            else:
                frame.scalars[param] = self.evaluate_expression(argument)
        try:
            frame.execute_block(callee.body)
        except FunctionExit as stop:
            if isinstance(stop.args[0], str):  # a failed check
                raise
            self.scalars.update(zip(call.results, stop.args[0], strict=True))

    def execute_loop(self, loop):
        if isinstance(loop, While):
            while self.evaluate_expression(loop.condition):
                self.execute_block(loop.body)
            return
        iterations = range(self.evaluate_expression(loop.start), self.evaluate_expression(loop.stop), loop.step)
        if len(iterations[:100]) == 100:
            raise UndefinedBehaviorError("the loop is too long to interpret")
        for self.scalars[loop.var] in iterations:
            self.execute_block(loop.body)

"""The typed loop IR that both front ends produce and every target consumes."""

from polyopt.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Load,
    Op,
    Var,
    all_of,
    any_of,
    buffer,
    cast,
    const,
    lift,
    op,
)
from polyopt.ir.stmt import (
    Alloc,
    Assign,
    Bind,
    Block,
    Break,
    Check,
    Declare,
    For,
    Function,
    If,
    LoopKind,
    MathMode,
    Return,
    Stmt,
    View,
    While,
)
from polyopt.ir.types import BOOL, F32, F64, I8, I16, I32, I64, INT, U8, U16, U32, U64, Type

__all__ = [
    "BOOL", "F32", "F64", "FALSE", "I8", "I16", "I32", "I64", "INT", "ONE", "TRUE", "U8", "U16", "U32", "U64", "ZERO",
    "Alloc", "Assign", "Bind", "Block", "Break", "Buffer", "Check", "Const", "Declare", "Expr", "For", "Function", "If",
    "Load", "LoopKind", "MathMode", "Op", "Return", "Stmt", "Type", "Var", "View", "While",
    "all_of", "any_of", "buffer", "cast", "const", "lift", "op",
]  # fmt: skip

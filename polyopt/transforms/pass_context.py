"""The state that the lowering passes share."""

from dataclasses import dataclass

from polyopt.analysis.alias import AliasAnalysis
from polyopt.ir import INT, Assign, Const, Expr, Function, Stmt, Type, Var
from polyopt.ir.names import NameGenerator
from polyopt.target.cpu import Machine


@dataclass(frozen=True)
class PassContext:
    """The function that is being lowered, with its name generator and its alias analysis."""

    function: Function
    name_generator: NameGenerator
    aliases: AliasAnalysis

    def create_variable(self, name_hint: str, type_: Type = INT) -> Var:
        """Return a new variable of `type_` with a unique name based on `name_hint`."""
        return Var(self.name_generator(name_hint), type_)

    def create_temporary(self, block: list[Stmt], name_hint: str, value: Expr) -> Expr:
        """Append an assignment of `value` to a new variable to `block`, and return it. Return a constant unchanged."""
        if isinstance(value, Const):
            return value
        var = self.create_variable(name_hint, value.type)
        block.append(Assign(var, value))
        return var


@dataclass(frozen=True)
class LoweringContext(PassContext):
    """The context of the passes that lower a function for the CPU `machine`."""

    machine: Machine

    @classmethod
    def from_function(cls, function: Function, machine: Machine) -> LoweringContext:
        return cls(function, NameGenerator.from_function(function), AliasAnalysis(function), machine)

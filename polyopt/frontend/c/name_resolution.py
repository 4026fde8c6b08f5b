"""Name resolution for the region's scopes, the enclosing function, the file scope and size macros."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from pycparser import CParser, c_ast

from polyopt.errors import UnsupportedError
from polyopt.frontend.c.arithmetic import Number, wrap_index
from polyopt.frontend.c.enums import compute_enum_type
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.parse.extensions import ALIAS_ATTRIBUTES, OPAQUE_CALL, TYPE_ATTRIBUTES, UNKNOWN_TYPE
from polyopt.frontend.c.parse.preprocess import PreprocessedFile
from polyopt.frontend.c.parse.translation_unit import Declaration, create_unsupported_error
from polyopt.frontend.c.symbols import Address, Interface, Lvalue, MemoryLvalue, MemoryOrigin, Variable
from polyopt.frontend.c.types import C_INT, Array, CType, Pointer, Scalar, Struct, Target, UnsupportedType
from polyopt.ir import INT, ZERO, Const, Var
from polyopt.ir.names import NameGenerator

Locals = ChainMap[str, Lvalue | c_ast.Typedef]
Evaluator = Callable[[c_ast.Node], Number | None]

MAX_INLINED_CONSTANT = 8
"""A constant of at most this magnitude is inlined, so that loops that it bounds can be unrolled."""
_ARITHMETIC_NODES = (c_ast.ID, c_ast.Constant, c_ast.BinaryOp, c_ast.StructRef)


@dataclass(frozen=True)
class _ExternalDeclaration:
    """A declaration outside the region."""

    node: c_ast.Node
    is_parameter: bool = False
    is_local: bool = False


class NameResolver:
    """Resolves the identifiers and types of a region, and records its external inputs in `interface`."""

    def __init__(
        self,
        file: PreprocessedFile,
        site: ast_queries.RegionSite,
        evaluate_constant: Evaluator,
        evaluate_at_entry: Evaluator,
    ) -> None:
        self.file, self.unit, self.placement = file, file.unit, site
        self._evaluate_constant, self._evaluate_at_entry = evaluate_constant, evaluate_at_entry
        self.target = Target.from_macros({name: macro.body for name, macro in file.macros.items()})
        self.interface = Interface()
        self.generate_name = NameGenerator()
        self.locals: Locals = ChainMap()
        self.in_helper = False
        self._region_offset = self.unit.get_offset(site.first)
        self._resolved: dict[str, Lvalue] = {}
        self.address_taken_in_region = ast_queries.find_address_taken_names(*site.statements, *self._iter_callees())
        """The names whose address is taken in the region or in a function that it calls."""
        self._resolving: set[str] = set()
        self._address_taken = ast_queries.find_address_taken_names(site.function.body)
        self._assigned = {
            ast_queries.get_identifier(ast_queries.get_assignment_target(node))
            for node in ast_queries.walk_nodes(site.function.body)
        }
        parameters = site.function.decl.type.args or ()
        self._enclosing = {
            parameter.name: _ExternalDeclaration(parameter, True, True)
            for parameter in parameters
            if isinstance(parameter, c_ast.Decl)
        }
        for node in site.iter_visible_declarations():
            self._enclosing |= {
                name: _ExternalDeclaration(declaration, False, True) for name, declaration in _iter_declared_names(node)
            }

    def _iter_callees(self) -> Iterator[c_ast.FuncDef]:
        pending, visited = [*self.placement.statements], set()
        while pending:
            for call in (node for node in ast_queries.walk_nodes(pending.pop()) if isinstance(node, c_ast.FuncCall)):
                if (
                    definition := self.unit.find_function_definition(ast_queries.get_identifier(call.name) or "")
                ) and definition not in visited:
                    visited.add(definition)
                    pending.append(self.unit.parse_declaration(definition)[0])
                    yield pending[-1]

    def create_error(self, node: c_ast.Node, construct: str, *rewrite: str) -> UnsupportedError:
        """Return the error for the unsupported `construct` at `node`, with an optional suggested `rewrite`."""
        return create_unsupported_error(self.unit.get_exact_location(node), construct, *rewrite)

    def is_variable(self, name: str) -> bool:
        """Return whether `name` is declared in a visible block scope."""
        return name in self.locals or (not self.in_helper and name in self._enclosing)

    def resolve_name(self, node: c_ast.ID) -> Lvalue:
        """Return the entity that the identifier `node` denotes in the current scope."""
        name = node.name
        if name in self.locals and not isinstance(local := self.locals[name], c_ast.Typedef):
            return local
        if self.in_helper and name in self._enclosing:
            raise self.create_error(
                node, f"the global `{name}`, which a local variable shadows at the region", "rename one of them"
            )
        if name not in self._resolved:
            self._resolved[name] = (
                self._resolve_macro(node) if name in self.file.symbolic_macros else self._resolve_external_name(node)
            )
        return self._resolved[name]

    def resolve_global_name(self, node: c_ast.ID) -> Lvalue:
        """Return the entity that the identifier `node` denotes at file scope, as in a called function."""
        saved = self.locals, self.in_helper
        self.locals, self.in_helper = ChainMap(), True
        lvalue = self.resolve_name(node)
        self.locals, self.in_helper = saved
        return lvalue

    def iter_assignments(self, *roots: c_ast.Node | None) -> Iterator[tuple[c_ast.Node, bool]]:
        """Yield each assignment to a non-local object in `roots` or their callees, and whether it is in a callee."""
        pending, visited = [(roots, frozenset[str](), False)], set()
        while pending:
            code, local_names, in_helper = pending.pop()
            for node in ast_queries.iter_nonlocal_effects(code, local_names):
                if not isinstance(node, c_ast.FuncCall):
                    yield node, in_helper
                elif (
                    definition := self.unit.find_function_definition(ast_queries.get_identifier(node.name) or "")
                ) and definition not in visited:
                    visited.add(definition)
                    function = self.unit.parse_declaration(definition)[0]
                    parameters = frozenset(
                        parameter.name
                        for parameter in function.decl.type.args or ()
                        if isinstance(parameter, c_ast.Decl)
                    )
                    pending.append(((function.body,), parameters, True))

    def _find_external_declaration(self, name: str) -> _ExternalDeclaration | None:
        if name in self._enclosing and not self.in_helper:
            return self._enclosing[name]
        for declaration in self.unit.iter_declarations_with_name(name):
            if declaration.start < self._region_offset or name in self.unit.typedefs:
                nodes = (
                    pair for node in self._parse_if_relevant(declaration, name) for pair in _iter_declared_names(node)
                )
                if declaration_node := dict(nodes).get(name):
                    return _ExternalDeclaration(declaration_node)
        return None

    def _parse_if_relevant(self, declaration: Declaration, name: str) -> list[c_ast.Node]:
        """Parse `declaration`, unless `name` is a typedef that another declaration defines."""
        typedef_declaration = self.unit.typedefs.get(name)
        if typedef_declaration is not None and typedef_declaration is not declaration:
            return []
        return self._parse_leniently(declaration)

    def _parse_leniently(self, declaration: Declaration) -> list[c_ast.Node]:
        """Parse `declaration`. Return no nodes if it is in a system header and has a syntax error."""
        try:
            return self.unit.parse_declaration(declaration)
        except UnsupportedError:
            if declaration.is_system:
                return []
            raise

    def _resolve_macro(self, node: c_ast.ID) -> Lvalue:
        text = f"int value = {self.file.macros[node.name].body};"
        value = self._evaluate_constant(CParser().parse(text).ext[0].init)
        if value is None:
            raise self.create_error(node, f"the value of `{node.name}`", "make it an integer, a float or a double")
        return self._create_named_constant(node.name, value.ctype, value)

    def _create_named_constant(self, name: str, ctype: Scalar, value: Number | None) -> Lvalue:
        number = int(value.index.value) if value and isinstance(value.index, Const) else None
        if value and number is not None and abs(number) <= MAX_INLINED_CONSTANT:
            self.interface.types[name] = ctype.type_name
            self.interface.entry_conditions[f"({name}) == {number}"] = None
            return wrap_index(ctype, ZERO + number)
        variable = self.create_external_scalar(name, ctype, MemoryOrigin(name, is_object=True))
        if number is not None and isinstance(variable.initial, Number) and isinstance(variable.initial.index, Var):
            self.interface.likely_values[variable.initial.index] = number
            self.interface.constants.add(variable.initial.index)
        return variable

    def _resolve_external_name(self, use: c_ast.ID) -> Lvalue:
        name, declaration = use.name, self._find_external_declaration(use.name)
        if name == OPAQUE_CALL:
            raise self.create_error(use, "a non-standard C extension")
        if declaration is None:
            raise self.create_error(use, f"`{name}`, which is not declared before the region", "declare it, or pass -D")
        node = declaration.node
        if isinstance(node, c_ast.Enumerator):
            return self._create_named_constant(name, C_INT, self._evaluate_constant(node.value) if node.value else None)
        ctype = self.resolve_external_type(node.type)
        if declaration.is_parameter and isinstance(ctype, Array):
            ctype = Pointer(ctype.element, "restrict" in getattr(node.type, "dim_quals", ()))
        is_automatic = declaration.is_local and not {"static", "extern"} & set(node.storage)
        attributes = self.unit.get_attributes(node) if is_automatic else self.unit.get_symbol_attributes(name)
        if not is_automatic and (alias_attributes := attributes & ALIAS_ATTRIBUTES):
            raise self.create_error(
                use, f"`{name}`, which `{min(alias_attributes)}` may make an alias", "use the name of its target"
            )
        may_escape = not is_automatic or name in self._address_taken or "cleanup" in attributes
        origin = MemoryOrigin(name, is_object=True, is_underived=True)
        match ctype:
            case Scalar() if is_automatic and ctype.type.is_integer and self._has_initial_value(node):
                return self._create_initialized_scalar(node, ctype, origin)
            case Scalar() if "const" in node.quals:
                value = self._evaluate_constant(node.init) if node.init and not ctype.type.is_float else None
                return self._create_named_constant(name, ctype, value)
            case Scalar():
                return self.create_external_scalar(
                    name,
                    ctype,
                    origin,
                    may_escape=may_escape,
                    is_register="register" in node.storage,
                    is_modified=name in self.address_taken_in_region,
                )
            case Pointer(element, is_restrict):
                is_underived = declaration.is_parameter and name not in self._assigned and not may_escape
                first_element = MemoryLvalue(element, MemoryOrigin(name, False, is_restrict, is_underived), (ZERO,))
                variable = Variable(name, ctype, None, Address(first_element), origin, may_escape)
                self.interface.variables.append(variable)
                return variable
            case UnsupportedType(description):
                raise self.create_error(use, f"`{name}`, which is of type {description}")
        return MemoryLvalue(ctype, origin)

    def _has_initial_value(self, node: c_ast.Decl) -> bool:
        """Return whether the local `node` and the operands of its initializer appear unmodified before the region."""
        if node.init is None or not all(
            isinstance(child, _ARITHMETIC_NODES) for child in ast_queries.walk_nodes(node.init)
        ):
            return False
        names = [child.name for child in ast_queries.walk_nodes(node.init) if isinstance(child, c_ast.ID)]
        return node.name not in names and self.placement.modified_before.isdisjoint([node.name, *names])

    def _create_initialized_scalar(self, node: c_ast.Decl, ctype: Scalar, origin: MemoryOrigin) -> Variable:
        """Create the scalar for `node`, assumed equal to its initializer.

        After `int size = n * m`, a loop up to `size` then covers the same elements as a nest over `n` and `m`.
        """
        if node.name in self._resolving:
            raise self.create_error(node, f"`{node.name}`, whose name is declared twice")
        self._resolving.add(node.name)
        value = self._evaluate_at_entry(node.init)
        self._resolving.remove(node.name)
        variable = self.create_external_scalar(node.name, ctype, origin, is_register="register" in node.storage)
        if value and value.index and isinstance(variable.initial, Number) and isinstance(variable.initial.index, Var):
            self.interface.assumed_values[variable.initial.index] = value.index
            variable = self.interface.variables[-1] = replace(variable, initial=wrap_index(ctype, value.index))
        return variable

    def create_external_scalar(
        self,
        text: str,
        ctype: Scalar,
        origin: MemoryOrigin,
        *,
        may_escape: bool = False,
        is_register: bool = False,
        is_modified: bool = False,
    ) -> Variable:
        """Create the variable for the external scalar `text`. An integer's initial value is a separate `INT` input."""
        name = text.replace("->", "_").replace(".", "_").replace("[0]", "")
        initial = None
        if not ctype.type.is_float and not is_modified:
            may_wrap = ctype.type.limits[1] >= 2**63
            initial = wrap_index(ctype, self.intern_argument(name, text), may_wrap=may_wrap)
        variable = Variable(
            text,
            ctype,
            Var(self.generate_name(name), ctype.type),
            initial,
            origin,
            may_escape,
            is_register,
            not is_modified,
        )
        self.interface.variables.append(variable)
        self.interface.types[text] = ctype.type_name
        return variable

    def intern_argument(self, name_hint: str, text: str) -> Var:
        """Return the integer input for the C expression `text`, creating it on first use."""
        matches = (var for var, argument in self.interface.arguments.items() if argument == text)
        var = next(matches, None) or Var(self.generate_name(re.sub(r"\W+", "_", name_hint)), INT)
        self.interface.arguments[var] = text
        return var

    def resolve_external_type(self, node: c_ast.Node) -> CType:
        """Return the type that `node` denotes outside the region."""
        return self._resolve_type(node, ChainMap(), None)

    def resolve_region_type(self, node: c_ast.Node) -> CType:
        """Return the type that `node` denotes in the region, and record its typedefs for the build-time type check."""
        return self._resolve_type(node, self.locals, self.interface.types)

    def resolve_parameter_type(self, node: c_ast.Node) -> CType:
        """Return the type of the parameter `node`.

        An array type is adjusted to a pointer with the argument's extents.
        """
        ctype = self._resolve_type(node, self.locals, None)
        return Pointer(ctype.element) if isinstance(ctype, Array) else self.resolve_region_type(node)

    def _resolve_type(self, node: c_ast.Node, scope: Locals, recorded_types: dict[str, str] | None) -> CType:
        if {"volatile", "_Atomic"} & set(getattr(node, "quals", None) or ()):
            return UnsupportedType("volatile or atomic")
        if attributes := self.unit.get_attributes(node) & TYPE_ATTRIBUTES:
            return UnsupportedType(f"`__attribute__(({min(attributes)}))`")
        match node:
            case c_ast.TypeDecl() | c_ast.Typename():
                ctype = self._resolve_type(node.type, scope, recorded_types)
                return (
                    replace(ctype, is_restrict=True)
                    if "restrict" in node.quals and isinstance(ctype, Pointer)
                    else ctype
                )
            case c_ast.ArrayDecl():
                return Array(self._resolve_type(node.type, scope, recorded_types), node.dim)
            case c_ast.PtrDecl():
                element = self._resolve_type(node.type, scope, None)
                if isinstance(element, Scalar):  # The layout of an aggregate is tested where it is accessed.
                    self._resolve_type(node.type, scope, recorded_types)
                return Pointer(element, "restrict" in node.quals)
            case c_ast.Struct() | c_ast.Enum():
                return self._resolve_tagged_type(node, scope, recorded_types)
            case c_ast.IdentifierType() if isinstance(local := scope.get(node.names[0]), c_ast.Typedef):
                return self._resolve_type(local.type, scope, recorded_types)
            case c_ast.IdentifierType() if node.names[0] == UNKNOWN_TYPE:
                return UnsupportedType("a compiler extension")
            case c_ast.IdentifierType():
                ctype = self._resolve_typedef(node, recorded_types) or self.target.resolve_specifiers(node.names)
                if recorded_types is not None and node.names == ["char"]:
                    recorded_types["(char)0"] = "char"
                return ctype
        return UnsupportedType("union" if isinstance(node, c_ast.Union) else "function")

    def _resolve_tagged_type(
        self, node: c_ast.Struct | c_ast.Enum, scope: Locals, recorded_types: dict[str, str] | None
    ) -> CType:
        definition = node if node.children() else self._find_tag_definition(type(node), node.name)
        ctype: CType
        if isinstance(node, c_ast.Struct):
            ctype = Struct(node.name or id(node), node.decls)
        elif definition is None:
            return UnsupportedType("incomplete enum")
        else:
            packed = "packed" in self.unit.get_attributes(definition)
            ctype = compute_enum_type(definition, self.target, self._evaluate_constant, packed=packed)
        if recorded_types is None or definition is None:
            return ctype
        if definition is not node and self.unit.get_offset(definition) < self._region_offset:
            self._record_type(f"(*({type(node).__name__.lower()} {node.name} *)0)", ctype, recorded_types)
        elif isinstance(node, c_ast.Struct) and not self._is_at_file_scope(definition):
            for member in _get_member_declarations(definition.decls):
                self._resolve_type(member.type, scope, recorded_types)
        else:
            raise self.create_error(node, "a type that is not defined before the region", "define it before the region")
        return ctype

    def _is_at_file_scope(self, node: c_ast.Node) -> bool:
        declaration = self.unit.find_enclosing_declaration(self.unit.get_offset(node))
        return declaration is not None and declaration.tokens[-1].text == ";"

    def _resolve_typedef(self, node: c_ast.IdentifierType, recorded_types: dict[str, str] | None) -> CType | None:
        name = node.names[0]
        declaration = (
            self._find_external_declaration(name) if name in self.unit.typedefs or name in self._enclosing else None
        )
        if declaration is None or not isinstance(declaration.node, c_ast.Typedef):
            return None
        ctype = self.resolve_external_type(declaration.node.type)
        if recorded_types is None:
            return ctype
        if not declaration.is_local and self.unit.typedefs[name].start > self._region_offset:
            raise self.create_error(node, f"the type `{name}`, which is defined after the region", "define it earlier")
        self._record_type(f"({name})0" if isinstance(ctype, Scalar) else f"(*({name} *)0)", ctype, recorded_types)
        return ctype

    def _record_type(self, expression: str, ctype: CType, recorded_types: dict[str, str]) -> None:
        """Require that every scalar in `expression` has the same type when the output is built."""
        match ctype:
            case Scalar(type_name):
                recorded_types[expression] = type_name
            case Array(element, extent):
                length = self._evaluate_constant(extent) if extent else None
                if length and isinstance(length.index, Const):
                    length_condition = f"sizeof {expression} / sizeof {expression}[0] == {length.index.value}"
                    self.interface.entry_conditions[length_condition] = None
                self._record_type(f"{expression}[0]", element, recorded_types)
            case Struct():
                for name, member in self.get_member_types(ctype).items():
                    self._record_type(f"{expression}.{name}", member, recorded_types)

    def get_member_types(self, struct: Struct) -> dict[str, CType]:
        """Return the type of each member of `struct`, by name."""
        definition = None if struct.members else self._find_tag_definition(c_ast.Struct, str(struct.tag))
        declarations = _get_member_declarations(struct.members or (definition.decls if definition else ()))
        return {member.name: self._get_member_type(member) for member in declarations}

    def _get_member_type(self, member: c_ast.Decl) -> CType:
        if member.bitsize:
            return UnsupportedType("bit-field")
        return (
            self.resolve_external_type(member.type) if member.name else UnsupportedType("anonymous structure or union")
        )

    def _find_tag_definition(self, kind: type[c_ast.Struct | c_ast.Enum], tag: str) -> c_ast.Node | None:
        local_nodes = [*self.placement.iter_visible_declarations(), *self.placement.statements][::-1]
        file_scope_nodes = (
            node
            for declaration in self.unit.iter_declarations_with_name(tag)
            for node in self._parse_leniently(declaration)
        )
        nodes = (node for root in chain(local_nodes, file_scope_nodes) for node in ast_queries.walk_nodes(root))
        return next((node for node in nodes if isinstance(node, kind) and node.name == tag and node.children()), None)


def _get_member_declarations(nodes: Iterable[c_ast.Node]) -> list[c_ast.Decl]:
    return [node for node in nodes if isinstance(node, c_ast.Decl)]


def _iter_declared_names(node: c_ast.Node) -> Iterator[tuple[str, c_ast.Node]]:
    for child in ast_queries.walk_nodes(getattr(node, "type", None)):
        if isinstance(child, c_ast.Enumerator):
            yield child.name, child
    if isinstance(node, c_ast.Decl | c_ast.Typedef) and node.name:
        yield node.name, node

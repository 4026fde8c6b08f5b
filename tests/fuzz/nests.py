"""Generate imperfect loop nests with arbitrary dependences, branches, scalars and gathers."""

from dataclasses import dataclass

from fuzz.strategy_patterns import format_index


@dataclass(frozen=True)
class InductionVariable:
    """A loop variable whose values lie in `range(lower_margin, size - upper_margin)`."""

    name: str
    size: str
    lower_margin: int = 0
    upper_margin: int = 0


class NestGenerator:
    def __init__(self, builder):
        self.builder, self.loop_variables, self.scalars = builder, [], []
        self.is_irregular = builder.flip_coin(0.4)
        """Whether to generate non-affine control flow and subscripts."""

    def emit_loop(self, depth):
        builder = self.builder
        name, size = "ijkl"[len(self.loop_variables)], builder.choose_shape(1)
        lower_margin, upper_margin = builder.choose(0, 0, 0, 1, 1, 2), builder.choose(0, 0, 0, 1, 1, 2)
        start, stop = str(lower_margin), f"{size} - {upper_margin}" if upper_margin else size
        if (outer_variables := [c for c in self.loop_variables if c.size == size]) and builder.flip_coin(0.5):
            outer = builder.choose(*outer_variables)
            if builder.flip_coin(0.5):
                start, lower_margin = builder.choose(
                    (outer.name, outer.lower_margin), (f"{outer.name} + 1", outer.lower_margin + 1)
                )
            else:
                stop, upper_margin = builder.choose(
                    (outer.name, outer.upper_margin + 1), (f"{outer.name} + 1", outer.upper_margin)
                )
        bounds = builder.choose(
            *[f"{start}, {stop}"] * 7, f"{start}, {stop}, 2", *[f"{stop} - 1, ({start}) - 1, -1"] * 2
        )
        with builder.open_block(f"for {name} in range({bounds})"):
            self.loop_variables.append(InductionVariable(name, size, lower_margin, upper_margin))
            self.emit_body(depth - 1)
            self.loop_variables.pop()

    def emit_body(self, depth):
        builder, outer_scalars = self.builder, list(self.scalars)
        simple = [self.emit_store] * 6 + [
            self.emit_scalar_assignment,
            self.emit_scalar_assignment,
            self.emit_reduction,
            self.emit_branch,
        ]
        if self.is_irregular:
            simple += [self.emit_jump, self.emit_search, self.emit_swap, self.emit_while_loop]
        inner = [lambda: self.emit_loop(depth)] * builder.choose(1, 1, 1, 2) if depth else []
        emitters = inner + [
            builder.choose(*simple) for _ in range(builder.choose(0, 0, 1) if depth else builder.choose(0, 0, 1, 2))
        ]
        builder.rng.shuffle(emitters)
        emit_last = builder.choose(self.emit_store, self.emit_store, self.emit_store, self.emit_reduction)
        if not depth or builder.flip_coin(0.2):
            emitters.append(emit_last)
        for emit in emitters:
            emit()
        self.scalars = outer_scalars

    def generate_subscript(self, variable):
        builder, i, size = self.builder, variable.name, variable.size
        if self.is_irregular and builder.flip_coin(0.25):
            irregular = [f"({i} + 1) % {size}", f"{i} // 2", f"max({i} - 1, 0)", f"min({i} + 2, {size} - 1)", "0", None]
            if not builder.c_compatible:
                irregular += [f"{i} - 1", "-1", f"({i} - 2) % {size}", f"-{i}", builder.choose(f"{i} + 1", i)]
            return builder.choose(*irregular) or f"{builder.add_index_array(size, size)}[{i}]"
        if builder.flip_coin(0.05):
            return f"{size} - 1 - {i}"
        offset = builder.rng.randint(-variable.lower_margin, variable.upper_margin) if builder.flip_coin(0.6) else 0
        return format_index(i, offset)

    def generate_element(self):
        builder = self.builder
        rank = min(builder.choose(1, 2, 2, 2, 3), len(self.loop_variables))
        axes = builder.rng.sample(self.loop_variables, rank) if builder.flip_coin(0.4) else self.loop_variables[-rank:]
        array = builder.choose_array("".join(axis.size for axis in axes), reuse_probability=0.5)
        return f"{array}[{', '.join(map(self.generate_subscript, axes))}]"

    def generate_expression(self, depth=2):
        builder, sample = self.builder, self.builder.rng.random()
        if not depth or sample < 0.2:
            return builder.choose(*self.scalars) if self.scalars and builder.flip_coin(0.5) else self.generate_element()
        a = self.generate_expression(depth - 1)
        if sample < 0.35:
            operator = builder.choose("*", "*", "+", "-")
            operands = builder.choose_number(), builder.choose_number(), builder.choose(*self.loop_variables).name
            return f"({a} {operator} {builder.choose(*operands)})"
        b = self.generate_expression(depth - 1)
        if sample < 0.85 or builder.kind == "c":
            return f"({a} {builder.choose('+', '+', '-', '*')} {b})"
        options = [
            f"{builder.choose('min', 'max')}({builder.cast_value(a)}, {builder.cast_value(b)})",
            f"({builder.cast_value(a)} if {self.generate_condition()} else {builder.cast_value(b)})",
        ]
        if builder.kind == "i":
            return builder.choose(
                *options,
                f"({a} {builder.choose('^', '&', '|')} {b})",
                f"({a} {builder.choose('//', '%', '>>')} {builder.choose_number()})",
            )
        if not builder.c_compatible and builder.flip_coin(0.3):
            builder.mark_inexact()
            return builder.choose(f"np.exp(-abs({a}))", f"np.sin({a})", f"np.tanh({a})", f"np.log(abs({a}) + 1)")
        return builder.choose(*options, f"({a} / (abs({b}) + 1))", f"np.sqrt(abs({a}))")

    def generate_condition(self):
        builder = self.builder
        i, j = builder.choose(*self.loop_variables), builder.choose(*self.loop_variables)
        if builder.kind != "c" and builder.flip_coin(0.5):
            left, operator = self.generate_expression(0), builder.choose("<", ">", "<=", "!=")
            return f"{left} {operator} {builder.choose(self.generate_expression(0), '1')}"
        affine = [f"{i.name} < {j.name} + 1", f"({i.name} + {j.name}) % 2 == 0", f"{i.name} == 1", f"{i.name} > 2"]
        return builder.choose(
            *affine, f"2 * {i.name} < {j.size}", f"{i.name} != {j.name} and {builder.choose(*affine)}"
        )

    def emit_store(self):
        target, operator = self.generate_element(), self.builder.choose("=", "=", "=", "+=", "+=", "-=")
        self.builder.add_line(f"{target} {operator} {self.generate_expression()}")

    def emit_scalar_assignment(self):
        builder = self.builder
        name = builder.choose(*self.scalars) if self.scalars and builder.flip_coin(0.4) else builder.create_name("v")
        builder.add_line(f"{name} = {builder.cast_value(self.generate_expression())}")
        self.scalars.append(name)

    def choose_accumulator(self):
        builder = self.builder
        if not builder.accumulators or builder.flip_coin(0.4):
            builder.accumulators.append(builder.create_name("s"))
        return builder.choose(*builder.accumulators)

    def emit_reduction(self):
        builder, value = self.builder, self.builder.cast_value(self.generate_expression(1))
        s = builder.choose(*self.scalars) if self.scalars and builder.flip_coin(0.5) else self.choose_accumulator()
        ordered = [f"{s} = max({s}, {value})", f"{s} = min({value}, {s})"] if builder.kind != "c" else []
        builder.add_line(builder.choose(*[f"{s} += {value}"] * 4, f"{s} = {value}", f"{s} = {value} - {s}", *ordered))
        if builder.flip_coin(0.15):
            self.scalars.append(s)

    def emit_branch(self):
        builder = self.builder
        for header in [f"if {self.generate_condition()}", "else"][: builder.choose(1, 1, 2)]:
            with builder.open_block(header):
                outer_scalars = list(self.scalars)
                for _ in range(builder.choose(1, 1, 2)):
                    builder.choose(self.emit_store, self.emit_store, self.emit_reduction)()
                self.scalars = outer_scalars

    def emit_jump(self):
        with self.builder.open_block(f"if {self.generate_condition()}"):
            self.builder.add_line(self.builder.choose("break", "continue"))

    def emit_search(self):
        builder = self.builder
        if builder.kind != "c":
            best, best_index, value = (
                self.choose_accumulator(),
                self.choose_accumulator(),
                builder.cast_value(self.generate_expression(1)),
            )
            with builder.open_block(f"if {value} {builder.choose('<', '>', '<=')} {best}"):
                builder.add_line(f"{best} = {value}")
                builder.add_line(f"{best_index} = {builder.cast_value(self.loop_variables[-1].name)}")

    def emit_swap(self):
        builder = self.builder
        a, b, temporary = self.generate_element(), self.generate_element(), builder.create_name("v")
        for line in (f"{temporary} = {builder.cast_value(a)}", f"{a} = {b}", f"{b} = {temporary}"):
            builder.add_line(line)

    def emit_while_loop(self):
        builder, count = self.builder, self.builder.create_name("count")
        builder.add_line(f"{count} = 0")
        with builder.open_block(f"while {count} < 3 and {self.generate_condition()}"):
            builder.add_line(f"{count} += 1")
            self.emit_store()


def generate_nest(builder):
    NestGenerator(builder).emit_loop(builder.choose(1, 2, 2, 2, 3, 3))

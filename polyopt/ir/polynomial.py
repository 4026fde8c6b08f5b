"""Integer polynomials over IR expressions, for comparing sizes and delinearizing subscripts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction

from polyopt.ir.expr import ONE, ZERO, Expr, Op, to_terms
from polyopt.support.unpatched_modules import math

Monomial = tuple[Expr, ...]


def _get_sort_key(monomial: Monomial) -> tuple[int, list[str]]:
    return len(monomial), [repr(atom) for atom in monomial]


def _multiply_atoms(monomial: Iterable[Expr]) -> Expr:
    return math.prod(monomial, start=ONE)


@dataclass(frozen=True)
class Polynomial:
    """A multivariate polynomial with integer coefficients, whose indeterminates are `INT` expressions."""

    terms: tuple[tuple[Monomial, int], ...] = ()
    """Monomials with nonzero coefficients, the leading one first. The factors of each monomial are sorted."""

    @classmethod
    def from_monomials(cls, scaled_monomials: Iterable[tuple[Iterable[Expr], int]]) -> Polynomial:
        """Return the sum of `scaled_monomials`, which are (factors, coefficient) pairs."""
        total: dict[Monomial, int] = {}
        for atoms, scale in scaled_monomials:
            monomial = tuple(sorted(atoms, key=repr))
            total[monomial] = total.get(monomial, 0) + scale
        return cls(tuple((m, total[m]) for m in sorted(total, key=_get_sort_key, reverse=True) if total[m]))

    @classmethod
    def from_expr(cls, value: Expr) -> Polynomial:
        """Return the `INT` expression `value` with its products expanded."""
        scaled_monomials: list[tuple[Monomial, int]] = []
        for atom, scale in to_terms(value).items():
            if isinstance(atom, Op) and atom.name == "mul":
                scaled_monomials += [
                    (m, scale * c) for m, c in (cls.from_expr(atom.args[0]) * cls.from_expr(atom.args[1])).terms
                ]
            else:
                scaled_monomials.append((() if atom is ONE else (atom,), scale))
        return cls.from_monomials(scaled_monomials)

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __add__(self, other: Polynomial) -> Polynomial:
        return self.from_monomials((*self.terms, *other.terms))

    def __neg__(self) -> Polynomial:
        return Polynomial(tuple((monomial, -scale) for monomial, scale in self.terms))

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return self.from_monomials(((*m, *n), a * b) for m, a in self.terms for n, b in other.terms)

    def __divmod__(self, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
        """Return the quotient and remainder of division by the nonzero `divisor`. Coefficients round toward zero."""
        leading, leading_scale = divisor.terms[0]
        quotient, remainder = Polynomial(), self
        while True:
            candidates = (
                (_divide_monomial(m, leading), math.trunc(Fraction(scale, leading_scale)))
                for m, scale in remainder.terms
            )
            step = next(
                (Polynomial(((m, multiplier),)) for m, multiplier in candidates if m is not None and multiplier), None
            )
            if step is None:
                return quotient, remainder
            quotient, remainder = quotient + step, remainder - step * divisor

    @property
    def expr(self) -> Expr:
        return sum((_multiply_atoms(monomial) * scale for monomial, scale in self.terms), ZERO)

    @property
    def content(self) -> int:
        """The greatest common divisor of the coefficients, with the sign of the leading one."""
        divisor = math.gcd(*(scale for _, scale in self.terms))
        return divisor if self.terms[0][1] > 0 else -divisor

    @property
    def primitive(self) -> Polynomial:
        """The primitive part: this polynomial divided by its `content`."""
        return Polynomial(tuple((monomial, scale // self.content) for monomial, scale in self.terms))

    @property
    def growth_order(self) -> tuple[int, int]:
        """A sort key for asymptotic growth: the degree, then the magnitude of the leading coefficient."""
        return len(self.terms[0][0]), abs(self.terms[0][1])

    def collect_coefficients(self, is_invariant: Callable[[Expr], bool]) -> dict[Expr, Polynomial]:
        """Map each product of variant atoms to its coefficient, a polynomial in the atoms that `is_invariant` accepts.

        The key of the invariant terms is `ONE`.
        """
        coefficients: dict[Expr, Polynomial] = {}
        for monomial, scale in self.terms:
            varying = _multiply_atoms(atom for atom in monomial if not is_invariant(atom))
            invariant_factor = self.from_monomials([(filter(is_invariant, monomial), scale)])
            coefficients[varying] = coefficients.get(varying, Polynomial()) + invariant_factor
        return coefficients


def _divide_monomial(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Return `monomial` divided by `factors`, or None if it is not divisible."""
    remaining = list(monomial)
    for factor in factors:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return tuple(remaining)

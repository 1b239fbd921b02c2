"""Integer expressions: a tensor's open dimensions, and a thread's position within them.

One algebra serves both, so the same kernel source takes fixed and open sizes. An expression is a
polynomial over atoms, and one that turns out constant is a plain `int`. A divisor whose sign is
not known is taken to be positive.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

LARGEST = 2**31 - 1

Term: TypeAlias = "tuple[Atom, ...]"


class Atom(str):
    """A factor that algebra cannot take apart. It is its text, which makes comparing it fast."""

    kind: str  # "dimension", "variable", "//", "%", "min" or "max"
    low: int
    high: int
    operands: tuple[Size, ...] = ()
    source: Any = None  # A dimension's name, or a variable's value.
    typical: int = 1


class Expr:
    """A sum of products of atoms, each with an integer coefficient."""

    def __init__(self, terms: dict[Term, int]) -> None:
        self.terms = terms

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | Expr):
            return NotImplemented
        return _collect(
            (tuple(sorted(left + right)) if right else left, a * b)
            for left, a in self.terms.items()
            for right, b in terms_of(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return divide(other, self)[1]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self._text)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known until the model runs")

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        products = (
            "*".join([str(factor)] * (factor != 1 or not term) + [*term])
            for term, factor in sorted(self.terms.items(), reverse=True)
        )
        return " + ".join(products).replace("+ -", "- ")

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for term, factor in self.terms.items():
            ends = [factor]
            for atom in term:
                ends = [end * limit for end in ends for limit in (atom.low, atom.high)]
            low, high = low + min(ends), high + max(ends)
        return low, high


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


def dimension(name: str, typical: int = 1) -> Expr:
    """An open dimension. Kernels are chosen for its `typical` value, and work for any."""
    text = name if name.isidentifier() else repr(name)
    return _new(text, "dimension", 1, LARGEST, source=name, typical=typical)


def variable(number: int, source: object, low: int, high: int) -> Size:
    """A value that only a running kernel knows."""
    return low if low == high else _new(f"${number}", "variable", low, high, source=source)


def terms_of(size: Size) -> dict[Term, int]:
    return size.terms if isinstance(size, Expr) else {(): size}


def bounds(size: Size) -> tuple[int, int]:
    return size.bounds if isinstance(size, Expr) else (size, size)


def surely_at_most(a: Size, b: Size) -> bool:
    return bounds(b - a)[0] >= 0


def atoms(size: Size) -> Iterator[Atom]:
    """Every atom of `size`, at any depth."""
    for term in terms_of(size):
        for atom in term:
            yield atom
            for operand in atom.operands:
                yield from atoms(operand)


def typical_values(shapes: Iterable[Shape]) -> dict[str, int]:
    """Each open dimension in these shapes, with its typical value."""
    found = (atom for shape in shapes for size in shape for atom in atoms(size))
    return {atom.source: atom.typical for atom in found if atom.kind == "dimension"}


def lone_atom(size: Size) -> Atom | None:
    """The atom that `size` is, if it is nothing more."""
    (term, factor), *others = terms_of(size).items()
    return term[0] if len(term) == 1 and factor == 1 and not others else None


def alignment(size: Size, limit: int) -> int:
    """The largest divisor of `limit` that surely divides `size`."""
    return math.gcd(limit, *terms_of(size).values())


def product(factors: Iterable[Size]) -> Size:
    result: Size = 1
    for factor in factors:
        result = result * factor
    return result


def ceil_div(a: Size, b: Size) -> Size:
    return -(a // -b) if surely_at_most(b, -1) else (a + b - 1) // b


def round_up(a: Size, multiple: int) -> Size:
    return ceil_div(a, multiple) * multiple


def minimum(a: Size, b: Size) -> Size:
    return _extreme(min, a, b) if (pair := _ordered(a, b)) is None else pair[0]


def maximum(a: Size, b: Size) -> Size:
    return _extreme(max, a, b) if (pair := _ordered(a, b)) is None else pair[1]


def distance(a: Size, b: Size) -> Size:
    return maximum(a - b, b - a)


def one_if_negative(size: Size) -> Size:
    return minimum(maximum(-size, 0), 1)


def divide(a: Size, b: Size) -> tuple[Size, Size]:
    """The floored quotient and the remainder, simplified."""
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    if a == b:
        return 1, 0
    if surely_at_most(b, -1):
        quotient, remainder = divide(-a, -b)
        return quotient, -remainder
    whole, rest = _split_multiples(a, b)
    low, high = bounds(rest)
    inner = lone_atom(rest)
    if rest == 0 or (inner and inner.kind == "%" and inner.operands[1] == b):
        return whole, rest
    if isinstance(b, int):
        if low // b == high // b:
            return whole + low // b, rest - low // b * b
        # In (8*i + lane) // 32, a lane below 8 cannot change the quotient.
        for unit in sorted({math.gcd(b, factor) for factor in terms_of(rest).values()} - {1}):
            coarse, fine = _split_multiples(rest, unit)
            if bounds(fine)[0] >= 0 and bounds(fine)[1] < unit:
                quotient, remainder = divide(coarse, b // unit)
                return whole + quotient, remainder * unit + fine
    remainder = _new(f"(({rest})%({b}))", "%", 0, bounds(b)[1] - 1, (rest, b))
    return whole + _quotient(rest, b), remainder


def truncating_divide(a: Size, b: Size) -> Size:
    """The quotient rounded toward zero, as in C."""
    if surely_at_most(b, -1):
        return truncating_divide(-a, -b)
    return maximum(a, 0) // b - maximum(-a, 0) // b


def ravel(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major position of `index`."""
    position: Size = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def unravel(position: Size, shape: Sequence[Size]) -> list[Size]:
    """The index at a row-major position. Past the end, the first long axis runs over."""
    index: list[Size] = [0] * len(shape)
    long_axes = [axis for axis, size in enumerate(shape) if size not in (0, 1)]
    for axis in reversed(long_axes[1:]):
        position, index[axis] = divide(position, shape[axis])
    if long_axes:
        index[long_axes[0]] = position
    return index


def cheapest_form(size: Size) -> Size:
    """Cancel an `unravel` against a later `ravel`, where that leaves less to compute."""

    def without_remainder(atom: Atom) -> Size:
        if atom.kind != "%":
            return _of(atom)
        a, b = atom.operands
        return _substitute(a, without_remainder) - a // b * b

    def cost(form: Size) -> int:
        return len(terms_of(form)) + len(set(atoms(form)))

    if not any(atom.kind == "%" for term in terms_of(size) for atom in term):
        return size
    return min(size, _substitute(size, without_remainder), key=cost)


OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": minimum,
    "max": maximum,
}


def with_dimensions(size: Size, values: Mapping[str, Size]) -> Size:
    """`size` with some of its dimensions replaced."""

    def value(atom: Atom) -> Size:
        if atom.kind == "dimension":
            return values.get(atom.source, _of(atom))
        return OPERATIONS[atom.kind](*(with_dimensions(side, values) for side in atom.operands))

    return size if isinstance(size, int) else _substitute(size, value)


def evaluate(size: Size, dimensions: Mapping[str, int] | None = None) -> int:
    """The value of `size` for these dimensions, or for typical ones if none are given."""
    if isinstance(size, int):
        return size

    def value(atom: Atom) -> int:
        if atom.kind == "dimension":
            return atom.typical if dimensions is None else dimensions[atom.source]
        a, b = (evaluate(side, dimensions) for side in atom.operands)
        if b == 0 and atom.kind in ("//", "%"):  # The tensor that it would index is empty.
            return 0
        return int(OPERATIONS[atom.kind](a, b))  # type: ignore[arg-type]

    return sum(factor * math.prod(map(value, term)) for term, factor in size.terms.items())


@dataclass(frozen=True)
class Condition:
    """Something that open dimensions must satisfy: `left` equals `right`, or is at most that."""

    left: Size
    relation: str  # "==" or "<="
    right: Size
    node: str

    def holds(self, dimensions: Mapping[str, int]) -> bool:
        left, right = evaluate(self.left, dimensions), evaluate(self.right, dimensions)
        return left == right if self.relation == "==" else left <= right


def _of(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def _new(
    text: str, kind: str, low: int, high: int, operands: tuple[Size, ...] = (), **more: Any
) -> Expr:
    atom = Atom(text)
    vars(atom).update(kind=kind, low=low, high=high, operands=operands, **more)
    return _of(atom)


def _collect(pairs: Iterable[tuple[Term, int]]) -> Size:
    terms: dict[Term, int] = {}
    for term, factor in pairs:
        terms[term] = terms.get(term, 0) + factor
    terms = {term: factor for term, factor in terms.items() if factor}
    return Expr(terms) if any(terms) else terms.get((), 0)


def _substitute(size: Size, replace: Callable[[Atom], Size]) -> Size:
    return _collect(
        (new_term, factor * new_factor)
        for term, factor in terms_of(size).items()
        for new_term, new_factor in terms_of(
            replace(term[0]) if len(term) == 1 else product(map(replace, term))
        ).items()
    )


def _split_multiples(a: Size, b: Size) -> tuple[Size, Size]:
    """Write `a` as `whole * b + rest`, moving each term that `b` divides into `whole`."""
    (divisor_term, divisor), *others = terms_of(b).items()
    if others:
        return 0, a
    whole, rest = [], []
    for term, factor in terms_of(a).items():
        remaining = list(term)
        for atom in divisor_term:
            if atom in remaining:
                remaining.remove(atom)
        divisible = len(remaining) == len(term) - len(divisor_term)
        if divisible and (factor % divisor == 0 or not term):
            whole.append((tuple(remaining), factor // divisor))
            factor %= divisor
        rest.append((term, factor))
    return _collect(whole), _collect(rest)


def _quotient(a: Size, b: Size) -> Size:
    constant = terms_of(a).get((), 0)
    inner = lone_atom(a - constant)
    if inner and inner.kind == "//":
        numerator, divisor = inner.operands
        return (numerator + divisor * constant) // (divisor * b)
    ends = [end // max(limit, 1) for end in bounds(a) for limit in bounds(b)]
    return _new(f"(({a})//({b}))", "//", min(ends), max(ends), (a, b))


def _ordered(a: Size, b: Size) -> tuple[Size, Size] | None:
    if surely_at_most(a, b):
        return a, b
    return (b, a) if surely_at_most(b, a) else None


def _extreme(pick: Callable[[int, int], int], a: Size, b: Size) -> Size:
    low, high = map(pick, bounds(a), bounds(b))
    return _new(f"{pick.__name__}({a}, {b})", pick.__name__, low, high, (a, b))

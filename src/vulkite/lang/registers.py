"""A small matrix that lives in registers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Self

from vulkite.lang.values import Value, multiply_add


class RegisterTile(tuple[tuple[Value, ...], ...]):
    """Rows of scalars, or of matrix fragments. It is immutable, and indexed while tracing.

    Its operations are traced row by row.
    """

    def __new__(cls, rows: Iterable[Iterable[Value]]) -> Self:
        tile = super().__new__(cls, map(tuple, rows))
        if len({len(row) for row in tile}) > 1:
            raise ValueError(f"a tile's rows differ in length: {[len(row) for row in tile]}")
        return tile

    @classmethod
    def full(cls, rows: int, columns: int, value: Value) -> Self:
        return cls([value] * columns for _ in range(rows))

    def columns(self) -> list[tuple[Value, ...]]:
        return list(zip(*self))

    def map(self, function: Callable[..., Value], *operands: Sequence[Value]) -> Self:
        """`function` of each element, and of each operand's value for the element's column."""
        return type(self)(
            [function(*values) for values in zip(row, *operands, strict=True)] for row in self
        )

    def plus(self, other: "RegisterTile") -> Self:
        return type(self)(map(Value.__add__, *rows) for rows in zip(self, other, strict=True))

    def plus_outer_product(
        self,
        lefts: Sequence[Value],
        rights: Sequence[Value],
        multiply_add: Callable[[Value, Value, Value], Value] = multiply_add,
    ) -> Self:
        """`tile[i][j] + lefts[i] * rights[j]`, which is one step along a product's K."""
        return type(self)(
            [multiply_add(left, right, total) for right, total in zip(rights, row, strict=True)]
            for left, row in zip(lefts, self, strict=True)
        )

    def rolled(self, rows: int) -> Self:
        """With the rows after the first `rows` moved to the front, and the last ones repeated.

        A loop on the GPU cannot index registers, so it takes the first rows and rolls the rest.
        """
        return type(self)(self[rows:] + self[-rows:])

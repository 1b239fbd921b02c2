"""Top-k, sorts and argmax, where rounding may rightly choose among scores that nearly tie."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from vulkite.cli.comparing import relative_error

Array = NDArray[Any]


class Ranking(NamedTuple):
    """One such op, as the reference ran it. Both arrays have the model's own order of axes."""

    scores: Array  # Higher is better.
    indices: Array  # Along `axis`, which is kept.
    axis: int
    ordered: bool

    @classmethod
    def along(cls, scores: Array, indices: Array, axis: int, largest: bool, ordered: bool) -> Self:
        scores = np.atleast_1d(scores).astype(np.promote_types(scores.dtype, np.float32))
        axis %= scores.ndim
        if indices.ndim != scores.ndim:
            indices = indices.reshape(*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
        return cls(scores if largest else -scores, indices, axis, ordered)

    def allows(self, indices: Array, tolerance: float) -> bool:
        """Whether they are distinct, and each has a score that ties with the one in its place."""
        if indices.size != self.indices.size:
            return False
        indices = indices.reshape(self.indices.shape)
        inside = ((indices >= 0) & (indices < self.scores.shape[self.axis])).all()
        if not (inside and np.diff(np.sort(indices, self.axis), axis=self.axis).all()):
            return False
        ours, theirs = self._scores_at(indices), self._scores_at(self.indices)
        if not self.ordered:
            ours, theirs = np.sort(ours, self.axis), np.sort(theirs, self.axis)
        return bool(_ties(ours, theirs, self._slack(theirs, tolerance)).all())

    def is_output(self, expected: Array) -> bool:
        whole = expected.dtype.kind in "iu"
        return whole and np.array_equal(expected.ravel(), self.indices.ravel())

    def realigned(
        self, results: Sequence[Array], expected: Sequence[Array], tolerance: float
    ) -> list[Array]:
        """`results`, with what near ties have moved put back as it is in `expected`.

        This is for when the reference cannot be run again. Outputs that begin with the shape of
        the indices are taken to have a row for each, and those rows must move together.
        """
        shape, aligned = self.indices.shape, list(results)
        numbers = [
            n for n, pair in enumerate(zip(results, expected)) if self._moves(*pair, tolerance)
        ]
        own = [n for n in numbers if self.is_output(expected[n])]
        if not numbers or not all(self.allows(results[n], tolerance) for n in own):
            return aligned

        def lines(x: Array) -> Array:
            """A view, as [..., k, row]."""
            return np.moveaxis(x.reshape(*shape, -1), self.axis, -2)

        for n in numbers:
            aligned[n] = results[n].copy()
        ours, theirs = ([lines(each[n]) for n in numbers] for each in (aligned, expected))
        chosen, others = self._scores_at(self.indices), self.scores.copy()
        np.put_along_axis(others, self.indices, -np.inf, self.axis)
        slack = self._slack(chosen, tolerance)
        replaceable = _ties(others.max(self.axis, keepdims=True), chosen, slack)
        replaceable &= shape[self.axis] < self.scores.shape[self.axis]
        chosen, slack, replaceable = (lines(x)[..., 0] for x in (chosen, slack, replaceable))
        differs = np.any([~_alike(a, b, tolerance).all(-1) for a, b in zip(ours, theirs)], 0)
        # Nothing is known of a newcomer's row but its index, so without that few are let in.
        most_new = shape[self.axis] if own else max(shape[self.axis] // 10, 1)
        for line in map(tuple, np.argwhere(differs)):
            rows, wanted = [x[line] for x in ours], [x[line] for x in theirs]
            sources = self._sources(rows, wanted, chosen[line], slack[line], tolerance)
            lost = sources < 0
            gone = replaceable[line]
            if own:
                at = numbers.index(own[0])
                gone = gone & ~np.isin(wanted[at][:, 0], rows[at])
            if lost.sum() <= most_new and gone[lost].all():
                for row, want in zip(rows, wanted):
                    row[...] = np.where(lost[:, None], want, row[sources])
        return aligned

    def _moves(self, result: Array, expected: Array, tolerance: float) -> bool:
        """Whether an output may have rows out of place. The scores themselves never have."""
        if not expected.size or result.shape != expected.shape:
            return False
        if expected.dtype.kind == "f" and (
            relative_error(result, expected) <= tolerance
            or np.array_equal(np.abs(expected), np.abs(self._scores_at(self.indices)))
        ):
            return False
        return expected.shape[: self.indices.ndim] == self.indices.shape or self.is_output(expected)

    def _sources(
        self, rows: list[Array], wanted: list[Array], scores: Array, slack: Array, tolerance: float
    ) -> Array:
        """For each wanted row, which of `rows` it is, among those in places that tie, or -1."""
        sources, free = np.full(len(scores), -1), np.ones(len(scores), bool)
        for place in range(len(scores)):
            near = free & (_ties(scores, scores[place], slack[place]) | (not self.ordered))
            for row, want in zip(rows, wanted):
                near[near] = _alike(row[near], want[place], tolerance)
            if near.any():
                sources[place] = min(
                    np.flatnonzero(near),
                    key=lambda at: sum(
                        relative_error(a[at], b[place]) for a, b in zip(rows, wanted)
                    ),
                )
                free[sources[place]] = False
        return sources

    def _scores_at(self, indices: Array) -> Array:
        return np.take_along_axis(self.scores, indices, self.axis)

    @staticmethod
    def _slack(chosen: Array, tolerance: float) -> Array:
        """A score near zero is no more exact than its neighbours."""
        sizes = np.abs(np.where(np.isfinite(chosen), chosen, 0))
        slack: Array = tolerance * np.maximum(sizes, np.median(sizes) if sizes.size else 0)
        return slack


def _ties(a: Array, b: Array, slack: Array) -> Array:
    return np.isclose(a, b, rtol=0, atol=slack, equal_nan=True)


def _alike(rows: Array, wanted: Array, tolerance: float) -> Array:
    """For each row. Integers must be equal."""
    size = np.abs(np.where(np.isfinite(wanted), wanted, 0).astype(float)).max(-1, keepdims=True)
    return np.asarray(_ties(rows, wanted, tolerance * size * (wanted.dtype.kind == "f")).all(-1))

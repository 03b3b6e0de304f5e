"""Calls that differ only in their number of rows. Serving sees thousands, and one check holds for them all."""

from __future__ import annotations

from collections.abc import Callable

from cubinery._device.arrays import Array
from cubinery._device.views import MAX_RAGGED_EXTENT
from cubinery._gemm.problem import Problem
from cubinery._gemm.selection import Candidate
from cubinery._launch.binding import Binding
from cubinery._launch.launcher import Launcher
from cubinery._launch.route import Route
from cubinery._store.tuning import rounded_rows


def admits(problem: Problem, binding: Binding) -> bool:
    """Whether nothing that was checked or allocated depends on m, but the extents themselves."""
    results = (view for name, view in problem.views.items() if name in ("out", "preact"))
    return (
        len(problem.arrays["a"].shape) == 2
        and problem.lead == (problem.m,)
        and problem.m > 1
        and problem.requests[0].ragged in ("none", "m")
        and not binding.workspace_bytes
        and all(view.strides[1] >= view.shape[2] * max(view.strides[2], 1) for view in results)
    )


class Family:
    def __init__(self, choose: Callable[[int], Candidate]) -> None:
        """`choose` selects for a number of rows, and gives the same for all that round alike."""
        self._choose = choose
        self._chosen: dict[int, str] = {}
        #: By artifact: a route, and the plan's inputs that hold m.
        self._routes: dict[str, tuple[Route, list[str]]] = {}

    def add(self, candidate: Candidate, route: Route, binding: Binding) -> None:
        self._routes[candidate.entry.stem] = route, binding.inputs_of["m"]

    def launcher(self, m: int) -> Launcher | None:
        """`None` if this call needs the full check, which then adds its route."""
        if not 1 < m <= MAX_RAGGED_EXTENT:
            return None
        rounded = rounded_rows(m)
        if rounded not in self._chosen:
            self._chosen[rounded] = self._choose(m).entry.stem
        if self._chosen[rounded] not in self._routes:
            return None
        route, inputs = self._routes[self._chosen[rounded]]
        allocations = {name: Array((m, *it.shape[1:]), *it[1:]) for name, it in route.allocations.items()}
        return Launcher(route, {**route.fixed, **dict.fromkeys(inputs, m)}, allocations)

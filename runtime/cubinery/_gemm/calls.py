"""A GEMM call, from its arguments to a checked problem, and from that to a route."""

from __future__ import annotations

import math
from collections.abc import Callable

from cubinery._device import arrays
from cubinery._device.arrays import Array
from cubinery._gemm.api import Form
from cubinery._gemm.problem import SCALARS, Problem
from cubinery._launch import summaries
from cubinery._launch.binding import Binding
from cubinery._launch.kernel import Kernel
from cubinery._launch.route import Route

_REQUIRED = ("a", "b", "sfa", "sfb", *SCALARS)


def check(form: Form, values: tuple, options: tuple, stream: int | None) -> Problem:
    handle = summaries.default_stream(values) if stream is None else stream
    return check_with(lambda name, value: arrays.describe(name, value, handle), form, values, options)


def check_with(describe: Callable[[str, object], Array], form: Form, values: tuple, options: tuple) -> Problem:
    found, scalars = {}, {}
    for name, value in zip(form.values, values, strict=True):
        if name in SCALARS and (number := summaries.number(value)) is not None:
            scalars[name] = number
        elif value is not None or name in _REQUIRED:
            found[name] = describe(name, value)
    return Problem(form.op, found, scalars, dict(zip(form.options, options, strict=True)))


def route(form: Form, values: tuple, problem: Problem, kernel: Kernel | None) -> tuple[Route, Binding | None]:
    """`kernel` is `None` if there is nothing to compute."""
    made = Route(dict(zip(form.values, values, strict=True)), problem.device, problem.allocations, form.results)
    binding = None
    if kernel:
        swizzle = {"max_swizzle_size": problem.config.max_swizzle_size}
        binding = Binding(kernel.name, kernel.artifact.signature, problem.views, swizzle)
        made.connect(kernel, binding, problem.arrays, problem.numbers)
    else:
        # Sums and maxima over nothing.
        reductions = (view for name, view in problem.views.items() if name in ("sum_sq", "amax") and not view.empty)
        made.zeroed = [(made.sources.index(view.source), 4 * math.prod(view.shape)) for view in reductions]
    if problem.options.get("keeps_amax"):
        made.zeroed = [it for it in made.zeroed if it[0] != made.sources.index("amax_out")]
    return made, binding

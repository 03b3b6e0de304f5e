"""`cubinery trace`."""

from __future__ import annotations

import contextlib
import re
import runpy
import sys
import textwrap
import traceback
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import cubinery
from cubinery import tracing
from cubinery._gemm import selection
from cubinery._gemm.problem import Problem
from cubinery._spec import architectures
from cubinery._spec.functions import Function
from cubinery._spec.operations import Operation
from cubinery._spec.user_variant import FUNCTION, SMALL_KERNELS
from cubinery._store import tuning
from cubinery._store.artifact import TUNING, Index
from cubinery._user.kernels import RecordedKernelCall
from cubinery.tracing import RecordedCall
from cubinery_aot.epilogue.loading import load
from cubinery_aot.errors import BuildError
from cubinery_aot.files import write_atomically
from cubinery_aot.printing import as_entry, counted, echo_json, json_option
from cubinery_aot.trace import cover, user_calls
from cubinery_aot.tune.command import SHAPES

_FIRST_LINE = "# Written by `cubinery trace`. Remove this line to keep it from being written again.\n"
_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("script", required=False, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("arguments", metavar="[-- ARGUMENTS...]", nargs=-1, type=click.UNPROCESSED)
@click.option("--model", metavar="NAME_OR_FOLDER", help="In place of a script: a Hugging Face model, from its config.")
@click.option("--train", is_flag=True, help="With --model: its backward pass too.")
@click.option("-o", "--output", type=_FILE, help="The manifest to write; else it is printed.")
@click.option("--shapes", type=_FILE, show_default="tuning/shapes.json beside -o", help="The shapes for `tune`.")
@click.option(
    "--check", "folder", metavar="DIR", type=click.Path(path_type=Path), help="Fail unless DIR serves all calls."
)
@click.option(
    "--arch",
    "archs",
    type=click.Choice(tuple(architectures.ARCHITECTURES)),
    multiple=True,
    show_default=f"{architectures.DEFAULT}, or DIR's",
    help="Repeatable.",
)
@click.option("--package", "name", default="traced-kernels", show_default=True, help="The package's name.")
@json_option
def trace(
    script: Path | None,
    arguments: tuple[str, ...],
    model: str | None,
    train: bool,
    output: Path | None,
    shapes: Path | None,
    folder: Path | None,
    archs: tuple[str, ...],
    name: str,
    as_json: bool,
) -> None:
    """Run a Python script in compile-only mode, and write the smallest manifest that serves its calls.

    The script must call cubinery on meta or fake tensors, or on CPU tensors, for which torch computes the results. Its
    own output goes to standard error.
    """
    from cubinery_aot import package

    if (script is None) == (model is None):
        raise click.UsageError("give either a SCRIPT or --model")
    if train and model is None:
        raise click.UsageError("--train is for --model; a script runs the backward pass itself")
    try:
        name = package.parse_name(name)
    except ValueError as error:
        raise click.UsageError(f"--package: {error}") from None
    if output and output.exists() and not output.read_bytes().startswith(_FIRST_LINE.encode()):
        raise BuildError(f"{output} is not as `cubinery trace` left it. Remove it, or choose another file with -o.")
    index = Index.read(folder) if folder else None
    archs = (
        archs
        or (index and tuple(sorted({kernel.variant.arch for kernel in index.kernels})))
        or (architectures.DEFAULT,)
    )
    with _as_deployed(None if output else index):
        calls = _run_script(script, arguments) if script else _run_model(str(model), train)
    gemms = (it for it in calls if not isinstance(it, RecordedKernelCall))
    problems = list({(it._problem.requests, it.config, it.l, it.m, it.n, it.k): it._problem for it in gemms}.values())
    own = user_calls.distinct(it for it in calls if isinstance(it, RecordedKernelCall))
    count = len(problems) + len(own)
    served = cover.smallest(problems, archs)
    text = cover.manifest(name, archs, [variant for variant, _ in served]) + user_calls.entries(own)
    missed = cover.misses(problems, index, archs) if index else {}
    refused = user_calls.refusals(own, index, archs) if index else {}

    if output or not index:
        for variant, _ in served:
            if reason := cover.refusal(variant, archs):
                raise BuildError(f"no kernel can be built for the calls that need {as_entry(variant)}: {reason}.")
    shapes = shapes or (output and output.parent / SHAPES)
    if shapes and problems:
        _write_shapes(shapes, problems)
    if output:
        write_atomically(output, (_FIRST_LINE + text).encode())
    lacking = {arch: [as_entry(v) for v, _ in cover.smallest(found, [arch])] for arch, found in missed.items()}
    if as_json:
        entries = [it.entry() for it, _ in served] + list({it.variant: it.entry for it in own}.values())
        missing = {arch: [*lacking.get(arch, ()), *refused.get(arch, ())] for arch in (*lacking, *refused)}
        echo_json({"calls": count, "entries": entries, "missing": missing})
    elif not output and not index:
        click.echo(text, nl=False)
    elif output:
        written = counted(len(served) + len({it.kernel for it in own}), "entry", "entries")
        click.echo(f"{output}: {written} for {counted(count, 'distinct call')}")
    for arch, lines in lacking.items():
        click.echo(f"{folder} does not serve {counted(len(missed[arch]), 'call')} on {arch}. Add:", err=True)
        click.echo("\n".join(f"  {entry}" for entry in lines), err=True)
    for arch, reasons in refused.items():
        click.echo(f"{folder} does not serve these calls of your own kernels on {arch}:", err=True)
        click.echo(textwrap.indent("\n".join(reasons), "  "), err=True)
    if missed or refused:
        raise SystemExit(1)
    if index and not as_json:
        click.echo(f"{folder} serves all {counted(count, 'distinct call')} on {', '.join(archs)}")


@contextlib.contextmanager
def _as_deployed(index: Index | None) -> Iterator[None]:
    tracing.checked = index
    try:
        yield
    finally:
        tracing.checked = None


def _run_model(name: str, train: bool) -> list[RecordedCall]:
    if not all(map(find_spec, ("torch", "transformers"))):
        raise BuildError("--model needs torch and transformers: pip install torch transformers")
    from cubinery_aot.trace import models

    with cubinery.compile_only() as calls, contextlib.redirect_stdout(sys.stderr):
        left = models.run_layers(name, train)
    if left:
        click.echo(textwrap.indent(left, "note: "), err=True)
    if not calls:
        raise BuildError(f"{name} has no layer that `cubinery.torch.convert` takes over.")
    return calls


def _cpu_twin(operation: Operation, named: dict[str, Any]) -> Any:
    from cubinery_aot.trace import cpu_twin  # It imports torch, which is the script's to do.

    return cpu_twin.call(operation, named)


def _small_twin(name: str, params: Mapping[str, Any], arguments: tuple) -> None:
    from cubinery_aot.verify import small

    small.run_twin(name, params, arguments)


def _function_named(name: str) -> Function | None:
    return load(name, Path()) if re.fullmatch(FUNCTION, name) and not name.startswith(f"{SMALL_KERNELS}:") else None


def _run_script(script: Path, arguments: tuple[str, ...]) -> list[RecordedCall]:
    """As `python SCRIPT` would."""
    before = sys.argv, list(sys.path)
    sys.argv = [str(script), *arguments]
    tracing.cpu_twin, tracing.small_twin, tracing.function_named = _cpu_twin, _small_twin, _function_named
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with cubinery.compile_only() as calls, contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise BuildError(f"{script} ended with the status {end.code!r}, so nothing was written.") from None
    except Exception as error:
        traceback.print_exception(error)
        raise BuildError(f"{script} failed, so nothing was written.") from None
    finally:
        sys.argv, sys.path[:] = before
        tracing.cpu_twin = tracing.small_twin = tracing.function_named = None
    if not calls:
        raise BuildError(
            f"{script} made no call of cubinery on meta, fake or CPU tensors. Is its model in bf16 or fp16?"
        )
    return calls


def _write_shapes(path: Path, problems: list[Problem]) -> None:
    """They join those that the file already lists."""
    gpu, listed = tuning.parse(path.read_bytes(), path) if path.exists() else (None, {})
    if gpu:
        raise BuildError(f"{path} is a table of measurements. Choose another file in {TUNING}/ with --shapes.")
    write_atomically(path, tuning.dump(None, {**listed, **{selection.shape_of(it): {} for it in problems}}))

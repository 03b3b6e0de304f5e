"""What runs on a cluster's workers. It needs no dask, and no file of the machine that asked."""

from __future__ import annotations

import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping

from cubinery._spec.user_variant import AnyVariant
from cubinery.errors import Error
from cubinery_aot.building import cache, workers
from cubinery_aot.building.cache import Compiled, Fingerprint
from cubinery_aot.errors import BuildError
from cubinery_aot.toolchain import toolchain

# Not `-m`, which would import this module twice, nor with the worker's folder on the path.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from cubinery_aot.building.remote import serve; serve()"


def objection(expected: Mapping[str, Fingerprint]) -> str | None:
    """Why this machine would not compile the same bytes as the one whose fingerprints these are."""
    try:
        for provider, theirs in expected.items():
            ours = cache.fingerprint(provider, toolchain())
            if differences := [text for part in theirs for text in _differences(part, ours[part], theirs[part])]:
                return "; ".join(differences)
    except Error as error:
        return str(error)
    return None


def _differences(part: str, ours: Mapping[str, str], theirs: Mapping[str, str]) -> Iterable[str]:
    names = sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
    if names and part == "sources":
        return [f"other sources ({', '.join(names)})"]
    return [f"other {part} ({name} is {ours.get(name, 'unset')}, not {theirs.get(name, 'unset')})" for name in names]


def compile_one(
    variant: AnyVariant, load: Callable[[], workers.Compile], expected: Fingerprint, timeout: float
) -> Compiled | str:
    """Raises `BuildError` on a worker that differs.

    A worker has threads, so it cannot fork safely, and it outlives edits to the sources. Hence a new interpreter.
    """
    request = pickle.dumps((variant, load, expected, timeout))
    done = subprocess.run([sys.executable, "-c", _PROGRAM, *sys.path], input=request, capture_output=True)
    if done.returncode:
        last_words = done.stderr[-workers.LOG_TAIL_BYTES :].decode(errors="replace")
        return f"the worker's compiler ended with status {done.returncode}.\n{last_words}".strip()
    refusal, outcome = pickle.loads(done.stdout)
    if refusal:
        raise BuildError(refusal)
    return outcome


def serve() -> None:
    """Answers one request of `compile_one`."""
    workers.die_with_parent()
    variant, load, expected, timeout = pickle.load(sys.stdin.buffer)
    answer, sys.stdout = sys.stdout.buffer, sys.stderr
    wanted, outcome = {variant.provider: expected}, None
    if not (refusal := objection(wanted)):
        ((_, outcome),) = workers.compile_all(load(), [variant], 1, timeout)
        # The sources may have been replaced meanwhile.
        refusal = objection(wanted)
    pickle.dump((refusal, outcome), answer)

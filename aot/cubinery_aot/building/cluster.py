"""Compiling on a dask.distributed cluster. Variants go out and files come back over its connections."""

from __future__ import annotations

import asyncio
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from importlib.util import find_spec

from distributed import Client, Future, KilledWorker

from cubinery._spec.user_variant import AnyVariant
from cubinery_aot.building import remote
from cubinery_aot.building.cache import Compiled, Fingerprint
from cubinery_aot.building.workers import Compile, Outcomes
from cubinery_aot.errors import BuildError

_CONNECT_SECONDS = 30
_POLL_SECONDS = 1
_FETCH_SECONDS = 30
_SAME = "Install this machine's cubinery[build,dask] on the scheduler and on every worker, and restart them."


def compile_all(
    address: str,
    load: Callable[[], Compile],
    variants: Sequence[AnyVariant],
    fingerprints: Mapping[str, Fingerprint],
    timeout: float,
) -> Outcomes:
    """As `workers.compile_all`. Closing the generator withdraws what has not started."""
    try:
        client = Client(address, timeout=min(timeout, _CONNECT_SECONDS), set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise BuildError(
            f"cannot reach a dask scheduler at {address} ({error}). Give its address, such as tcp://HOST:8786."
        ) from error
    with client:
        try:
            _check(client, fingerprints)
            futures = {
                client.submit(remote.compile_one, v, load, fingerprints[v.provider], timeout, pure=False): v
                for v in variants
            }
            yield from _collect(client, futures, timeout)
        except (CancelledError, OSError) as error:
            raise BuildError(f"lost the dask scheduler at {address}. Finished variants are in the cache.") from error


def _check(client: Client, fingerprints: Mapping[str, Fingerprint]) -> None:
    """Refuse early and by name. Each task checks again, for the workers that join later."""
    if client.run_on_scheduler(find_spec, "cubinery_aot") is None:
        raise BuildError(f"the dask scheduler has no cubinery. {_SAME}")
    answers = client.run(remote.objection, fingerprints, on_error="return")
    # A worker that cannot be reached is lost, not different.
    refused = [f"  {worker}: {why}" for worker, why in sorted(answers.items()) if why and not isinstance(why, OSError)]
    if refused:
        raise BuildError("\n".join(["these dask workers differ from this machine:", *refused, _SAME]))


def _collect(client: Client, futures: dict[Future, AnyVariant], timeout: float) -> Outcomes:
    finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
    for future in futures:
        future.add_done_callback(finished.put)
    last_seen = time.monotonic()
    while futures:
        try:
            future = finished.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            if client.status != "running":
                raise CancelledError from None
            if client.nthreads():
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > timeout:
                raise BuildError(
                    f"the dask cluster has had no worker for {timeout:g} s. Start one, or raise --timeout."
                ) from None
            continue
        last_seen = time.monotonic()
        if (outcome := _outcome(future)) is None:
            future.add_done_callback(finished.put)
        else:
            yield futures.pop(future), outcome
            future.release()


def _outcome(future: Future) -> Compiled | str | None:
    """`None` if the result was lost with its worker, in which case the scheduler has it compiled again."""
    try:
        return future.result(timeout=_FETCH_SECONDS)
    except (TimeoutError, asyncio.TimeoutError):  # Distinct before Python 3.11.
        return None
    except KilledWorker:
        return "each worker that tried it died. If memory ran out, give the workers fewer threads."
    except CancelledError:
        raise
    except Exception as error:
        raise BuildError(f"a dask worker cannot compile as this machine does: {error}. {_SAME}") from error

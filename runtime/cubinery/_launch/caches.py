"""Caches of calls. They are bounded, because serving sees thousands of shapes."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable
from typing import Any, TypeVar

ENTRIES = 4096
_Value = TypeVar("_Value")
_lock = threading.Lock()


def remember(cache: dict[Any, _Value], key: Hashable, value: _Value) -> _Value:
    """A full cache forgets its oldest eighth."""
    with _lock:
        if len(cache) >= ENTRIES:
            for old in list(itertools.islice(cache, ENTRIES // 8)):
                del cache[old]
        cache[key] = value
    return value

"""Names and text in C. Whatever a manifest or a kernel named reaches the source only through these."""

from __future__ import annotations

import re
from collections.abc import Iterable

_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class compl
    concept const const_cast consteval constexpr constinit continue co_await co_return co_yield decltype default delete
    do double dynamic_cast else enum errno explicit export extern false float for friend goto if inline int linux long
    mutable namespace new noexcept not not_eq nullptr offsetof operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unix unsigned using virtual void
    volatile wchar_t while xor xor_eq NULL
""".split()  # noqa: SIM905


def identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    name = name if name[:1].isalpha() else f"k{name}"
    return f"{name}_" if name in _RESERVED or name.endswith("_t") else name


def distinct(texts: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """An identifier for each, numbered where two would be the same."""
    names, used = [], set(taken)
    for text in texts:
        name, number = identifier(text), 1
        while name in used:
            number += 1
            name = f"{identifier(text).rstrip('_')}_{number}"
        used.add(name)
        names.append(name)
    return names


def literal(text: str) -> str:
    """A string literal. It is safe in a comment too."""
    plain = re.compile(rb"[A-Za-z0-9 _.,:;()\[\]{}=+<>'-]")
    return '"' + "".join(chr(byte) if plain.match(bytes([byte])) else f"\\{byte:03o}" for byte in text.encode()) + '"'

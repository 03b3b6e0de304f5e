"""What each variant key's values mean, in the spellings that people use."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from cubinery._spec.functions import Function
from cubinery._spec.variant import CHOICES, LISTED_TERMS, TILING, Variant, spell
from cubinery_aot.epilogue import EpilogueError
from cubinery_aot.epilogue.loading import load
from cubinery_aot.errors import did_you_mean
from cubinery_aot.manifest.document import Node, Place

DTYPE_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float4_e2m1fn_x2": "e2m1",
    "float8_e8m0fnu": "e8m0",
}
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
#: How many extents each shape may have, and how to write it.
SHAPES = {
    "tile": ((2, 3), "rows by columns, as in 128x256, or 128x256x64 with a depth"),
    "cluster": ((2,), "blocks along the rows by blocks along the columns, as in 2x1"),
}
COUNT = r"0*[1-9][0-9]{0,5}"
#: What stands between a shape's extents.
TIMES = "[x×*,]"
SWITCHES = ("pingpong", "swap_ab")
COUNTS = ("split_k", "stages")
NULL_IS_NONE = ("epilogue", "activation", "ragged")


@dataclass(frozen=True, eq=False)
class Choice:
    """One value of one key, where the manifest lists it."""

    key: str
    #: As `Variant.create` takes it; `None` is `auto`.
    value: Any
    place: Place

    def __str__(self) -> str:
        return f"{self.key}: {spell(self.key, self.value)}"

    def describes(self, variant: Variant) -> bool:
        return self.value in descriptions(variant, self.key)


def descriptions(variant: Variant, key: str) -> tuple[Any, ...]:
    """The values of a key that describe a variant."""
    actual = getattr(variant, key)
    if key == "tile" and actual:
        return actual, actual[:2]
    return (actual or "none",) if key == "activation" else (actual,)


def axis(key: str, node: Node) -> tuple[Choice, ...]:
    """The distinct values that a node lists for a key."""
    items = node.items()
    if not items:
        raise node.place.error(f"{key} is an empty list, which gives no variants. List a value, or remove the key.")
    if key in SHAPES and all(isinstance(item.value, str) and item.value.strip().isdigit() for item in items):
        items = [node]
    choices: dict[Any, Choice] = {}
    for item in items:
        value = _value(key, item)
        choices.setdefault(value, Choice(key, value, item.place))
    return tuple(choices.values())


def _function(node: Node) -> Function | None:
    name = "none" if node.value is None else node.text("function", '"fusions:soft_cap"')
    try:
        return None if name.lower() == "none" else load(name, node.place.path.parent)
    except EpilogueError as error:
        raise node.place.error(f"function {name!r}: {error}") from None


def _value(key: str, node: Node) -> Any:
    if key == "function":
        return _function(node)
    if node.value is None and key in TILING:
        return None
    if node.value is None and key in NULL_IS_NONE:
        typed = "none"
    elif key in SHAPES and isinstance(node.value, list):
        typed = "x".join(item.text(key, _example(key)) for item in node.value)
    else:
        typed = node.text(key, _example(key))
    word = " ".join(unicodedata.normalize("NFKC", typed).lower().split())
    word = re.sub(r" ?\+ ?", "+", word).replace("-", "_")
    try:
        return _parse(key, word)
    except ValueError as advice:
        brackets = " To list several values, put them in [brackets]." if "," in word else ""
        raise node.place.error(f"{key} cannot be {typed!r}.{advice}{brackets}") from None


def _example(key: str) -> str:
    return "auto" if key in TILING else "none" if key == "epilogue" else str(CHOICES[key][0])


def _parse(key: str, word: str) -> Any:
    """Raises `ValueError` with sentences of advice."""
    if key in TILING and word == "auto":
        return None
    if key in SHAPES:
        lengths, form = SHAPES[key]
        extents = re.split(f" ?{TIMES} ?", word.removeprefix("(").removesuffix(")").strip())
        if len(extents) not in lengths or not all(re.fullmatch(COUNT, extent) for extent in extents):
            raise ValueError(f" Write auto, or {form}.")
        return tuple(map(int, extents))
    if key in SWITCHES:
        if word not in BOOLEANS:
            raise ValueError(" Write auto, true or false.")
        return BOOLEANS[word]
    if key in COUNTS:
        if not re.fullmatch(COUNT, word):
            raise ValueError(" Write auto, or a whole number from 1 to 999999.")
        return int(word)
    if key == "epilogue":
        return _terms(word)
    return _choice(key, word)


def _terms(word: str) -> tuple[str, ...]:
    terms = [] if word == "none" else word.split("+")
    for term in terms:
        if term not in LISTED_TERMS:
            raise ValueError(
                f"{did_you_mean(term, LISTED_TERMS)} Write none, or terms joined by +: {', '.join(LISTED_TERMS)}."
            )
    return tuple(term for term in LISTED_TERMS if term in terms)


def _choice(key: str, word: str) -> Any:
    if key.endswith("dtype"):
        word = word.removeprefix("torch.")
        word = DTYPE_NAMES.get(word, word)
    elif key == "arch" and (parts := re.fullmatch(r"(?:sm[_ ]?)?([0-9]+)\.?([0-9])([af]?)", word)):
        word = f"sm_{parts[1]}{parts[2]}{parts[3]}"
        word += "a" * (not parts[3] and word not in CHOICES[key])
    known = {str(choice): choice for choice in CHOICES[key]}
    if word not in known:
        raise ValueError(f"{did_you_mean(word, known)} It takes {', '.join(known)}.")
    return known[word]

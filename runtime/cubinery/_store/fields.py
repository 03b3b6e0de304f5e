"""What each field of an artifact's JSON may hold. Every function here raises `ValueError`, naming the field."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, get_args

from cubinery._spec import rules
from cubinery._spec.signature import Argument, Kind, Signature, Symbol
from cubinery._spec.user_variant import FUNCTION, AnyVariant, CapturedVariant, UserVariant
from cubinery._spec.variant import CHOICES, LISTED_TERMS, TILING, Variant


class Unknown(ValueError):
    """A variant is well formed, but has a key or a word that a later release may have added."""


class Rule(NamedTuple):
    holds: Callable[[Any], Any]
    #: Completes "it must be".
    wanted: str


def check(record: Any, what: str, table: Mapping[str, Rule], required: Collection[str] | None = None) -> dict[str, Any]:
    """The record, if it has the `required` keys (by default all), no key outside the table, and only valid values."""
    if type(record) is not dict:
        raise ValueError(f"{what} is {record!r:.80}; it must be an object")
    for key, value in record.items():
        if key not in table:
            raise ValueError(f"{what} has the unknown key {key!r:.80}")
        if not table[key].holds(value):
            raise ValueError(f"{key} of {what} is {value!r:.80}; it must be {table[key].wanted}")
    if len(record) < len(table):
        for key in table if required is None else required:
            if key not in record:
                raise ValueError(f"{what} has no {key}")
    return record


def whole(low: int, high: int = 2**31 - 1) -> Rule:
    return Rule(lambda value: type(value) is int and low <= value <= high, f"a whole number from {low} to {high}")


def matching(pattern: str, wanted: str) -> Rule:
    match = re.compile(pattern).fullmatch
    return Rule(lambda value: type(value) is str and match(value), wanted)


def one_of(choices: tuple[Any, ...]) -> Rule:
    # To Python, True is 1 and 32.0 is 32.
    kind = type(choices[0])
    return Rule(lambda value: type(value) is kind and value in choices, f"one of {', '.join(map(str, choices))}")


def list_of(item: Rule, length: int | None = None) -> Rule:
    return Rule(
        lambda value: type(value) is list and length in (None, len(value)) and all(map(item.holds, value)),
        f"a list{f' of {length}' if length else ''}, each {item.wanted}",
    )


#: Free of control characters, so that it cannot forge a line or drive a terminal.
TEXT = Rule(lambda value: type(value) is str and value and value.isprintable(), "printable text")
OBJECT = Rule(lambda value: type(value) is dict, "an object")
_TEXTS = Rule(
    lambda value: type(value) is dict and all(map(TEXT.holds, (*value, *value.values()))), "an object of text"
)
_COUNT = whole(1)
_FLAG = Rule(lambda value: type(value) is bool, "true or false")
_CHECKSUM = matching("[0-9a-f]{64}", "a SHA-256 in lower-case hexadecimal")
_WORD = matching("[A-Za-z0-9][A-Za-z0-9._+!-]*", "letters, digits and . _ + ! -")

_TABLE_NAME = matching(r"[a-z0-9-]{1,200}\.json", "a table's name")
_TABLES = Rule(
    lambda value: type(value) is dict and all(_TABLE_NAME.holds(k) and _CHECKSUM.holds(v) for k, v in value.items()),
    "an object of file names and checksums",
)

INDEX = {"format": _COUNT, "package": _WORD, "version": _WORD, "kernels": list_of(OBJECT), "tuning": _TABLES}
ENTRY = {
    "stem": matching(r"[a-z0-9_]+/[A-Za-z0-9][A-Za-z0-9._-]{0,248}", "ARCH/NAME, a path that never leaves the folder"),
    "entries": list_of(TEXT),
    "variant": OBJECT,
    "resources": OBJECT,
    "cubin_bytes": _COUNT,
    "cubin_sha256": _CHECKSUM,
    "json_sha256": _CHECKSUM,
    "signature": OBJECT,
}
ARTIFACT = {
    "format": _COUNT,
    **dict.fromkeys(("variant", "signature", "plan", "resources"), OBJECT),
    "cubin_sha256": _CHECKSUM,
    "toolchain": _TEXTS,
}
RESOURCES = dict.fromkeys(("registers", "spill_bytes", "shared_bytes"), whole(0))


def _function(stored: Any) -> Any:
    from cubinery._spec import functions

    return functions.read(stored)


_COMPUTATION = {
    "function": Rule(_function, "a function's name, inputs, outputs, whether it has pairs, and program"),
    **{key: one_of(choices) for key, choices in CHOICES.items() if key not in TILING},
    "epilogue": list_of(one_of(LISTED_TERMS)),
}
_TILING = {
    "tile": list_of(_COUNT, 3),
    "cluster": list_of(_COUNT, 2),
    "pingpong": _FLAG,
    "swap_ab": _FLAG,
    "split_k": _COUNT,
    "stages": _COUNT,
    "scheduler": one_of(CHOICES["scheduler"]),
}


def _is_param(value: Any) -> bool:
    return all(map(_is_param, value)) if type(value) is list else type(value) is not dict


_USER_VARIANT = {
    "entry": matching(FUNCTION, "module:function"),
    "params": Rule(
        lambda value: type(value) is dict and all(name.isidentifier() and _is_param(value[name]) for name in value),
        "an object of names and plain values",
    ),
    "arch": one_of(CHOICES["arch"]),
    "options": TEXT,
    "writes": list_of(TEXT),
}
_CAPTURED_VARIANT = {
    "capture": _USER_VARIANT["entry"],
    **{key: _USER_VARIANT[key] for key in ("params", "arch")},
    "multiprocessors": _COUNT,
    "kernel": TEXT,
    "key": _TEXTS,
}

_FIXED = whole(0, 2**63 - 1)
_EXTENT = Rule(lambda value: _FIXED.holds(value) or TEXT.holds(value), "a whole number or a symbol")
_DTYPE = matching("[a-z][a-z0-9_]*", "a type's name")
_ARGUMENT = {
    "name": matching(r"[\w.]+", "a parameter's name"),
    "kind": one_of(get_args(Kind)),
    "dtype": Rule(lambda value: value is None or _DTYPE.holds(value), _DTYPE.wanted),
    "shape": list_of(_EXTENT),
    "stride": list_of(_EXTENT),
    "align": Rule(lambda value: _COUNT.holds(value) and value.bit_count() == 1, "a power of two"),
    "nullable": _FLAG,
    "zeroed": _FLAG,
    "unit": whole(0),
    "value": Rule(lambda value: value is None or type(value) in (bool, int, float), "a number or null"),
    "divisibility": _COUNT,
    "factors": list_of(
        Rule(
            lambda pair: type(pair) is list and len(pair) == 2 and TEXT.holds(pair[0]) and _COUNT.holds(pair[1]),
            "a symbol and a positive divisor",
        )
    ),
}
_SYMBOL = {"name": TEXT, "bits": one_of((32, 64)), "divisibility": _COUNT}


def variant(record: dict[str, Any], seen: dict[str, dict[str, Any]]) -> AnyVariant:
    """A built variant. Most differ from another only in their tiling, so `seen` keeps what is checked of the rest."""
    if "capture" in record:
        return CapturedVariant.of(**_keys(record, _CAPTURED_VARIANT))
    if "entry" in record:
        _keys(record, _USER_VARIANT, ("entry", "params", "arch"))
        return UserVariant.create(**record)
    rest = dict(record)
    tiling = {key: rest.pop(key) for key in TILING if key in rest}
    # Unlike equality, this tells 32 from 32.0.
    text = repr(rest)
    if text not in seen:
        seen[text] = vars(untiled(rest))
    _keys(tiling, _TILING, ("tile", "cluster", "scheduler"))
    tiling.update(tile=tuple(tiling["tile"]), cluster=tuple(tiling["cluster"]))
    return Variant(**seen[text] | tiling)


def _keys(record: dict[str, Any], table: Mapping[str, Rule], required: Collection[str] | None = None) -> dict[str, Any]:
    try:
        return check(record, "a variant", table, required)
    except ValueError:
        _expect_known(record, table)
        raise


def _expect_known(record: dict[str, Any], table: Mapping[str, Rule]) -> None:
    for key, value in record.items():
        choices = LISTED_TERMS if key == "epilogue" else CHOICES.get(key, ())
        for word in value if key == "epilogue" and type(value) is list else [value] * bool(choices):
            if type(word) is type(choices[0]) and word not in choices and _WORD.holds(str(word)):
                raise Unknown(f"this one does not know the {key} {word!s:.80}")
    for key in record:
        if key not in table and _WORD.holds(key):
            raise Unknown(f"this one does not know the key {key:.80}")


def untiled(record: dict[str, Any]) -> Variant:
    keys = dict(_keys(record, _COMPUTATION, ("op", "dtype")))
    made = Variant.create(function=_function(keys.pop("function")) if "function" in keys else None, **keys)
    for key in record:
        if getattr(made, key) is None:
            raise ValueError(f"{key} does not apply to the variant {made.name}")
    if broken := rules.violation(made):
        raise ValueError(f"a variant breaks a rule: {broken}")
    return made


def signature(record: Any) -> Signature:
    check(record, "the signature", dict.fromkeys(("arguments", "symbols"), list_of(OBJECT)))
    arguments = []
    for item in record["arguments"]:
        check(item, "an argument", _ARGUMENT, ("name", "kind"))
        lists = {key: tuple(item.get(key, ())) for key in ("shape", "stride")}
        arguments.append(Argument(**{**item, **lists, "factors": tuple(map(tuple, item.get("factors", ())))}))
    symbols = (Symbol(**check(item, "a symbol", _SYMBOL, ("name", "bits"))) for item in record["symbols"])
    return Signature(arguments=tuple(arguments), symbols=tuple(symbols))

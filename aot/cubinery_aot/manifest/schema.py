"""The manifest's JSON Schema, from the tables that the reader uses.

It must never mark what `check` accepts. So a value has an `enum` of its usual spellings, which an editor offers, and a
pattern for all the others. Draft 7 is the one that every YAML editor knows.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from cubinery._spec.architectures import ARCHITECTURES
from cubinery._spec.user_variant import FUNCTION
from cubinery._spec.variant import CHOICES, LISTED_TERMS, TILING
from cubinery_aot import package
from cubinery_aot.manifest import keys, values

Schema = dict[str, Any]

#: The reader takes these as text, but an editor's YAML makes a number of `1.10`.
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_NULL: Schema = {"type": "null"}
_POSITIVE: Schema = {"type": "integer", "minimum": 1}


def json_schema() -> Schema:
    axes = {key: _ref(key) for key in keys.VARIANT}
    combining = {"configs": _ref("mappings"), "exclude": _ref("mappings"), "extends": _TEXT}
    params = {"type": ["object", "null"], "additionalProperties": _ref("param")}
    function = _matching(FUNCTION)
    own = {
        **dict.fromkeys(keys.USER_KINDS, function),
        **dict.fromkeys(("configs", "exclude"), _one_or_more(params, least=0)),
        "options": {"type": [*_TEXT["type"], "null"]},
        "writes": _one_or_more(_TEXT),
        "multiprocessors": _any(_POSITIVE, _matching(values.COUNT)),
        "params": params,
        "arch": _ref("arch"),
        "extends": _TEXT,
    }
    about = {
        "name": {**_TEXT, **_pattern(package.NAME)},
        "version": _TEXT,
        "license": {"type": "string", "examples": ["Apache-2.0", "MIT", "BSD-3-Clause", "LicenseRef-Proprietary"]},
        "license_files": _one_or_more(_TEXT, least=0),
    }
    inherited = {key: text for key, text in keys.COMBINING.items() if key != "extends"}
    top = {
        "package": _any(_mapping(keys.PACKAGE, about), about["name"]),
        "arch": _ref("arch"),
        "cuda": _any({"enum": list(map(int, keys.CUDA))}, _matching(f"({_spelt('cu')})?{_either(keys.CUDA)}")),
        "defaults": {**_mapping({**keys.VARIANT, **inherited}, {**axes, **combining}), "type": ["object", "null"]},
        "kernels": {"type": "object", "minProperties": 1, "additionalProperties": _entry()},
    }
    # With the keys that make it another kind, so that an editor offers them in an empty entry.
    gemm = {**keys.VARIANT, **keys.COMBINING, **{kind: keys.USER[kind] for kind in keys.USER_KINDS}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "cubinery manifest",
        "description": "The kernels to build. `cubinery check` also applies the rules between keys.",
        **_mapping(keys.TOP, top),
        "patternProperties": {"^" + _either(keys.OWN_PREFIXES).replace(".", r"\."): {}},
        **_any({"required": ["kernels"]}, {"required": ["<<"]}),
        "definitions": {
            "gemm": _mapping(gemm, {**own, **axes, **combining}),
            **{kind: _mapping({**its, **keys.USER_SHARED}, own) for kind, its in keys.USER_KINDS.items()},
            "mappings": _any(_NULL, _one_or_more(_mapping(keys.VARIANT, axes), least=0)),
            "param": {"type": [*_TEXT["type"], "null", "array"], "items": _ref("param")},
            **{key: {"description": text, **_one_or_more(_ref(f"one_{key}"))} for key, text in keys.VARIANT.items()},
            **{f"one_{key}": _value(key) for key in keys.VARIANT},
        },
    }


def _entry() -> Schema:
    """One that starts from another is of that one's kind, which a schema cannot look up."""
    inherits = _any({"required": ["extends"]}, {"required": ["<<"]})
    schema = {"if": inherits, "then": _any(*map(_ref, ("gemm", *keys.USER_KINDS))), "else": _ref("gemm")}
    for kind in keys.USER_KINDS:
        schema = {"if": {"required": [kind]}, "then": _ref(kind), "else": schema}
    return schema


def _mapping(meanings: Mapping[str, str], schemas: Mapping[str, Schema]) -> Schema:
    """Draft 7 ignores whatever stands beside a `$ref`. An axis has its description where it is defined."""
    properties: Schema = {}
    for key, text in meanings.items():
        schema = {"allOf": [schemas[key]]} if "$ref" in schemas[key] else schemas[key]
        properties[key] = _ref(key) if text == keys.VARIANT.get(key) else {"description": text, **schema}
    return {"type": "object", "properties": {**properties, "<<": {}}, "additionalProperties": False}


def _value(key: str) -> Schema:
    if key == "function":
        return _any({"enum": ["none"]}, _matching(f"{FUNCTION}|{_spelt('none')}"), _NULL)
    usual, patterns, others = _spellings(key)
    if key in TILING:
        usual, patterns = ["auto", *usual], [_spelt("auto"), *patterns]
    if key in TILING or key in values.NULL_IS_NONE:
        others.append(_NULL)
    # The reader folds full-width letters and their like, which are too many to list.
    return _any({"enum": usual}, _matching("|".join([*patterns, r".*[^\t-~].*"])), *others)


def _spellings(key: str) -> tuple[list[Any], list[str], list[Schema]]:
    """The values to offer, patterns for all that are text, and schemas for those that are not."""
    if key in values.SHAPES:
        lengths, count = values.SHAPES[key][0], values.COUNT
        times = values.TIMES.replace("x", "xX")
        text = rf"\(?\s*{count}(\s*{times}\s*{count}){{{min(lengths) - 1},{max(lengths) - 1}}}\s*\)?"
        extents = {"items": _any(_POSITIVE, _matching(count)), "minItems": min(lengths), "maxItems": max(lengths)}
        return [], [text], [{"type": "array", **extents}]
    if key in values.SWITCHES:
        return [True, False], list(map(_spelt, values.BOOLEANS)), []
    if key in values.COUNTS:
        return [], [values.COUNT], [_POSITIVE]
    if key == "epilogue":
        term = _either(map(_spelt, LISTED_TERMS))
        return ["none", *LISTED_TERMS], [_spelt("none"), rf"{term}(\s*\+\s*{term})*"], []
    usual = list(CHOICES[key])
    if key == "arch":
        return usual, *_architectures()
    if key.endswith("dtype"):
        names = [*usual, *(name for name, meant in values.DTYPE_NAMES.items() if meant in usual)]
        return usual, [f"({_spelt('torch.')})?{_either(map(_spelt, names))}"], []
    return usual, [_spelt(str(choice)) for choice in usual], []


def _architectures() -> tuple[list[str], list[Schema]]:
    """Such as `sm90`, `9.0a`, and the numbers 90 and 9.0."""
    endings, numbers = [], set[float]()
    for arch, it in ARCHITECTURES.items():
        major, minor = it.capability
        endings.append(rf"{major}\.?{minor}" + {"a": "[aA]?", "f": "[fF]"}.get(arch[-1], ""))
        numbers |= {int(f"{major}{minor}"), float(f"{major}.{minor}")}
    pattern = rf"({_spelt('sm')}([_-]|\s*))?{_either(endings)}"
    return [pattern], [{"enum": sorted(numbers), "doNotSuggest": True}]


def _spelt(word: str) -> str:
    """In any case, and with `-` for `_`. A schema's patterns have no flags."""
    special = {"_": "[_-]", "+": r"\s*\+\s*", ".": r"\."}
    return "".join(f"[{it}{it.upper()}]" if it.isalpha() else special.get(it, it) for it in word)


def _either(patterns: Iterable[str]) -> str:
    return f"({'|'.join(patterns)})"


def _pattern(pattern: str) -> Schema:
    return {"pattern": rf"^\s*({pattern})\s*$"}


def _matching(pattern: str) -> Schema:
    return {"type": "string", **_pattern(pattern)}


def _one_or_more(item: Schema, least: int = 1) -> Schema:
    return _any(item, {"type": "array", "items": item, "minItems": least})


def _any(*schemas: Schema) -> Schema:
    return {"anyOf": list(schemas)}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}

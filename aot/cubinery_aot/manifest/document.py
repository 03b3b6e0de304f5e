"""A YAML file as a tree of text, lists and mappings that remember their lines.

Scalars stay text, and the key decides what they mean: to YAML itself, version 1.10 is the number 1.1.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from cubinery_aot.errors import ManifestError, did_you_mean

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
#: Counted as if every alias were written out.
MAX_NODES = 200_000
_TOO_DEEP = f"a manifest may be nested at most {MAX_DEPTH} deep. Check the brackets."
_TOO_MANY = f"with its aliases written out, this holds more than {MAX_NODES:,} values. Use lists as axes, or split it."
#: libyaml, which PyYAML's wheels include, is several times as fast.
_Parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True)
class Place:
    path: Path
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def error(self, message: str) -> ManifestError:
        return ManifestError(f"{self}: {message}")


@dataclass(frozen=True, eq=False)
class Node:
    place: Place
    #: `None` is YAML's null.
    value: str | list[Node] | dict[str, Node] | None
    #: Where each of a mapping's keys stands. Keys that came through `<<` are absent.
    written: dict[str, Place] = field(default_factory=dict)
    size: int = 1
    quoted: bool = False

    def items(self) -> list[Node]:
        """The items of a list; anything else is a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def text(self, key: str, example: str) -> str:
        if isinstance(self.value, str):
            return self.value.strip()
        raise self.place.error(f"{key} takes one value here, but has {self._kind()}. Write one, such as {example}.")

    def mapping(self, what: str, example: str) -> dict[str, Node]:
        if isinstance(self.value, dict):
            return self.value
        hint = " Put a space after each colon." if isinstance(self.value, str) and ":" in self.value else ""
        raise self.place.error(f"{what} must be a mapping, such as {example}, but is {self._kind()}.{hint}")

    def key_place(self, key: str) -> Place:
        return self.written.get(key, self.place)

    def unknown_key(self, key: str, what: str, known: Collection[str]) -> ManifestError:
        hint = " Put a space after the colon." if ":" in key else did_you_mean(key, known)
        hint = hint or f" Its keys are {', '.join(known)}."
        return self.key_place(key).error(f"{what} has no key {key!r}.{hint}")

    def _kind(self) -> str:
        if isinstance(self.value, str):
            return f"the text {self.value!r}"
        return "nothing" if self.value is None else "a list" if isinstance(self.value, list) else "a mapping"


def load(path: Path) -> Node:
    text = _plain_spaces(_decode(path), path)
    try:
        loader = _Loader(text, path)
        documents = []
        while loader.check_node():
            documents.append(loader.convert(loader.get_node()))
    except yaml.reader.ReaderError as error:
        place = Place(path, text.count("\n", 0, error.position) + 1)
        raise place.error(f"YAML does not allow the character U+{error.character:04X}. Remove it.") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, path) from None
    documents = [document for document in documents if document.value is not None]
    if len(documents) > 1:
        raise documents[1].place.error("a second YAML document starts here. Remove the `---` above it.")
    return documents[0] if documents else Node(Place(path, 1), {})


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ManifestError(f"{path}: cannot read the manifest: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ManifestError(f"{path}: a manifest may have at most {MAX_BYTES:,} bytes. Use lists as axes, or split it.")
    if data.startswith(b"\xff\xfe") or data[1:2] == b"\0":
        encoding = "utf-16-le"
    elif data.startswith((b"\xfe\xff", b"\0")):
        encoding = "utf-16-be"
    else:
        encoding = "utf-8"
    # Bytes of a legacy code page do no harm in a comment. Anywhere else, `_Loader` refuses what they turn into.
    return re.sub(r"\r\n?", "\n", data.decode(encoding, errors="replace").removeprefix("\ufeff"))


def _plain_spaces(text: str, path: Path) -> str:
    """Turn tabs, and the no-break spaces of pasted text, into spaces. Only a tab that indents is ambiguous."""
    text = text.replace("\xa0", " ")
    if indented := re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE):
        place = Place(path, text.count("\n", 0, indented.start()) + 1)
        raise place.error("this line is indented with a tab, which YAML does not allow. Use spaces.")
    return text.replace("\t", " ")


def _syntax_error(error: yaml.MarkedYAMLError, text: str, path: Path) -> ManifestError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "nesting depth" in (error.problem or ""):
        # libyaml looks ahead, and can reach a limit of its own first.
        return Place(path, line).error(_TOO_DEEP)
    lacks_key = (error.problem or "").startswith(("mapping values are not allowed", "could not find expected ':'"))
    if lacks_key and (keyless := _line_without_key(text, error.context_mark.line + 2 if error.context_mark else line)):
        return Place(path, keyless[0]).error(f"{keyless[1]!r} is not a key and its value.{_colon_hint(keyless[1])}")
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return Place(path, line).error(
        f"this is not valid YAML: {error.problem}{context}. "
        "Check the indentation, that brackets and quotes are closed, and that a space follows each colon."
    )


def _line_without_key(text: str, before: int) -> tuple[int, str] | None:
    """The first of the lines just above this one that have no key. YAML reads on, and fails only at the next key."""
    found = None
    for number, line in reversed(list(enumerate(text.split("\n")[: before - 1], 1))):
        line = re.sub(r"(^| )#.*", "", line).strip()
        if re.search(r":( |$)|^[\]}]|^---", line):
            break
        found = (number, line) if line else found
    return found


def _colon_hint(text: str) -> str:
    """For text that was meant as `key: value`."""
    parts = re.fullmatch(r"((?:- +)?[\w-]+) *[:=： ] *(\S.*)", text)
    return f" Write a colon and then a space: `{parts[1]}: {parts[2]}`." if parts else ""


class _Loader(yaml.composer.Composer, yaml.resolver.Resolver):
    """Composes in Python whatever the parser, so that the limits hold while the file is being read."""

    def __init__(self, text: str, path: Path) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.Resolver.__init__(self)
        # This refuses control characters, at a position in characters. libyaml's would be in bytes.
        yaml.reader.Reader(text)
        parser = _Parser(text)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._path = path
        self._depth = self._composed = 0
        # An alias shares its anchor's node, so nothing is expanded. `None` marks a node that is being converted.
        self._converted: dict[yaml.Node, Node | None] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._composed += 1
        if self._depth > MAX_DEPTH or self._composed > MAX_NODES:
            place = Place(self._path, self.peek_event().start_mark.line + 1)
            raise place.error(_TOO_DEEP if self._depth > MAX_DEPTH else _TOO_MANY)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def convert(self, source: Any) -> Node:
        place = Place(self._path, source.start_mark.line + 1)
        if source not in self._converted:
            self._converted[source] = None
            self._converted[source] = self._convert(source, place)
        node = self._converted[source]
        if node is None:
            raise place.error("this anchor contains an alias of itself. Remove the alias.")
        if node.size > MAX_NODES:
            raise place.error(_TOO_MANY)
        return node

    def _convert(self, source: yaml.Node, place: Place) -> Node:
        if not source.tag.startswith("tag:yaml.org,2002:"):
            raise place.error(f"a manifest takes no tags. Remove {source.tag!r}.")
        if isinstance(source, yaml.MappingNode):
            return self._mapping(source, place)
        if isinstance(source, yaml.SequenceNode):
            items = [self.convert(item) for item in source.value]
            return Node(place, items, size=1 + sum(item.size for item in items))
        if "\ufffd" in source.value:
            raise place.error(f"{source.value!r} has bytes that are not UTF-8. Save the file as UTF-8.")
        return Node(
            place, None if source.tag.endswith(":null") else source.value, quoted=bool(getattr(source, "style", None))
        )

    def _mapping(self, source: yaml.MappingNode, place: Place) -> Node:
        merged: dict[str, Node] = {}
        own: dict[str, Node] = {}
        written: dict[str, Place] = {}
        size = 1
        for key_source, value_source in source.value:
            key, value = self.convert(key_source), self.convert(value_source)
            if not isinstance(key_source, yaml.ScalarNode):
                raise key.place.error("a key must be a word. Check the brackets and braces.")
            name = key_source.value.strip()
            size += 1 + value.size
            if size > MAX_NODES:
                break
            if key_source.tag.endswith(":merge"):
                for base in value.items():
                    for base_key, base_value in base.mapping("what follows `<<`", "*anchor").items():
                        merged.setdefault(base_key, base_value)
            elif name in own:
                raise key.place.error(f"{name!r} is already given on line {written[name].line}. Keep one of the two.")
            else:
                own[name], written[name] = value, key.place
        return Node(place, {**merged, **own}, written, size)

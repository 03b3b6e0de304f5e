"""Editing JSON records, and a copy of the fixture package to edit."""

import json
import shutil
from pathlib import Path

from cubinery._store.artifact import INDEX, sha256

FIXTURE = Path(__file__).parent / "fixtures/format-1"
#: As a value, removes the key or the item.
ABSENT = object()


def paths(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key)
        yield from paths(item, (*path, key))


def replaced(record, path, value):
    """A copy, which shares what is not on the path."""
    copy, (key, *rest) = record.copy(), path
    if not rest and value is ABSENT:
        del copy[key]
    else:
        copy[key] = replaced(record[key], rest, value) if rest else value
    return copy


class Package:
    """`index` and `artifacts` stay as in the fixture. Each edit starts from them, and keeps the checksums right."""

    def __init__(self, folder):
        self.folder = shutil.copytree(FIXTURE / "artifacts", folder)
        self.index = json.loads((folder / INDEX).read_bytes())
        self.artifacts = [json.loads(self.file(number, "json").read_bytes()) for number in range(2)]

    def file(self, number, suffix):
        return self.folder / f"{self.index['kernels'][number]['stem']}.{suffix}"

    def edit_index(self, path, value):
        (self.folder / INDEX).write_text(json.dumps(replaced(self.index, path, value)))

    def edit_artifact(self, number, path, value):
        data = json.dumps(replaced(self.artifacts[number], path, value)).encode()
        self.file(number, "json").write_bytes(data)
        self.edit_index(("kernels", number, "json_sha256"), sha256(data))

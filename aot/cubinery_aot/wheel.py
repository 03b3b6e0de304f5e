"""An artifact folder as wheels whose bytes depend only on the artifacts, the records given and cubinery's version."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import stat
import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from cubinery._store.artifact import ENTRY_POINT_GROUP, INDEX, Index
from cubinery.errors import ArtifactError
from cubinery_aot import package
from cubinery_aot.building import licenses, output, shards
from cubinery_aot.building.licenses import Licenses
from cubinery_aot.errors import BuildError
from cubinery_aot.files import write_atomically
from cubinery_aot.rendering import templates_in
from cubinery_aot.verify import record

#: With this prefix, no package name can shadow a module of the runtime or of anyone else.
_MODULE_PREFIX = "cubinery_pkg_"
_TAG = "py3-none-any"
_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)
_MOST_NAMED = 10

Passes = dict[record.Checksums, set[str]]


def write_wheels(
    index: Index, destination: Path, *, records: Sequence[Path], split_by_arch: bool, max_bytes: int | None
) -> tuple[list[Path], list[str]]:
    """Write wheels into the folder `destination`; return their paths, and warnings. A refusal writes none."""
    try:
        name, version = package.parse_name(index.package), package.parse_version(index.version)
    except (ValueError, TypeError) as error:
        raise ArtifactError(f"{index.folder / INDEX}: {error}") from None
    if marker := shards.read_marker(index.folder):
        raise BuildError(f"{index.folder} holds only {marker.name}. Join the shards with `cubinery merge` first.")
    passes = _required_passes(index, records) if records else None
    notices = licenses.read(index)

    parts = {name: index}
    if split_by_arch:
        parts = {
            f"{name}-{arch.replace('_', '')}": replace(
                index, kernels=tuple(kernel for kernel in index.kernels if kernel.variant.arch == arch)
            )
            for arch in sorted({kernel.variant.arch for kernel in index.kernels})
        }
    wheels = {}
    for part_name, part in parts.items():
        file, data = _pack(part, part_name, version, passes, notices.of(part))
        if max_bytes is not None and len(data) > max_bytes:
            raise BuildError(f"{file} would be {len(data):,} bytes, over the budget of {max_bytes:,}. {_savings(part)}")
        wheels[destination / file] = data
    for path, data in wheels.items():
        write_atomically(path, data)
    return list(wheels), [*filter(None, map(package.clash, parts)), *notices.gaps(index)]


def _required_passes(index: Index, records: Sequence[Path]) -> Passes:
    passes: Passes = {}
    for path in records:
        for checksums, gpus in record.read_file(path / record.FILE if path.is_dir() else path).items():
            passes.setdefault(checksums, set()).update(gpus)
    if unproven := [kernel.name for kernel in index.kernels if record.checksums_of(kernel) not in passes]:
        lines = [
            f"{len(unproven)} of {len(index.kernels)} kernels have no pass in {', '.join(map(str, records))}:",
            *(f"  {name}" for name in unproven[:_MOST_NAMED]),
            *(["  ..."] if len(unproven) > _MOST_NAMED else []),
            f"A pass is for the exact bytes that ran. Run `cubinery verify` on this build, and use its {record.FILE}.",
        ]
        raise BuildError("\n".join(lines))
    return passes


def _savings(index: Index) -> str:
    sizes: Counter[str] = Counter()
    for kernel in index.kernels:
        sizes.update(dict.fromkeys(kernel.entries, kernel.cubin_bytes))
    largest = ", ".join(f"{entry} ({size:,})" for entry, size in sizes.most_common(3))
    split = ", or pass --split-by-arch" if len({kernel.variant.arch for kernel in index.kernels}) > 1 else ""
    return f"The largest entries, in bytes of cubin before compression: {largest}. Build fewer variants{split}."


def _pack(index: Index, name: str, version: str, passes: Passes | None, notices: Licenses) -> tuple[str, bytes]:
    """A wheel's file name and contents."""
    escaped = name.replace("-", "_")
    module, info = _MODULE_PREFIX + escaped, f"{escaped}-{version}.dist-info"
    contents = {INDEX: index.dump(), **output.kernel_files(index)}
    if passes is not None:
        # Of these kernels alone: what else was verified must not change the wheel.
        packed = map(record.checksums_of, index.kernels)
        contents[record.FILE] = record.dump({checksums: passes[checksums] for checksums in packed})
    files = {f"{module}/{file}": data for file, data in contents.items()}
    theirs = {f"{owner}/{file}": text for owner, texts in notices.packages.items() for file, text in texts.items()}
    license_files = {**notices.files, **theirs}
    for file, text in license_files.items():
        files[f"{info}/licenses/{file}"] = text.encode(errors="surrogateescape")

    templates = templates_in("wheel")
    values = {
        "name": name,
        "version": version,
        "module": module,
        "tag": _TAG,
        "group": ENTRY_POINT_GROUP,
        "runtime_version": _runtime_version(),
        "license": notices.license,
        "license_files": license_files,
        "packages": notices.packages,
    }
    for folder, file in ((module, "__init__.py"), (info, "METADATA"), (info, "WHEEL"), (info, "entry_points.txt")):
        files[f"{folder}/{file}"] = templates.get_template(f"{file}.j2").render(values).encode()
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")
    return f"{escaped}-{version}-{_TAG}.whl", _zip(files)


def _runtime_version() -> str:
    try:
        # `>=` does not take a local version such as 0.1.0+acme.
        return metadata.version("cubinery").partition("+")[0]
    except metadata.PackageNotFoundError:
        raise BuildError("a kernel wheel requires the installed version of cubinery. Install cubinery first.") from None


def _record(files: dict[str, bytes], own_name: str) -> bytes:
    text = io.StringIO()
    rows = csv.writer(text, lineterminator="\n")
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows.writerow([name, f"sha256={digest}", len(data)])
    rows.writerow([own_name, "", ""])
    return text.getvalue().encode()


def _zip(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name, _ZIP_EPOCH)
            member.external_attr = (stat.S_IFREG | 0o644) << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()

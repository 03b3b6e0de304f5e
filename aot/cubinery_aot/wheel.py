"""An artifact folder as a wheel whose bytes depend only on the artifacts and on cubinery's version."""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import stat
import zipfile
from importlib import metadata
from pathlib import Path

import jinja2

from cubinery.artifact import ENTRY_POINT_GROUP, INDEX, Index
from cubinery.errors import ArtifactError
from cubinery_aot import package
from cubinery_aot.errors import BuildError
from cubinery_aot.files import write_atomically

#: With this prefix, no package name can shadow a module of the runtime or of anyone else.
_MODULE_PREFIX = "cubinery_pkg_"
_TAG = "py3-none-any"
_ZIP_EPOCH = (1980, 1, 1, 0, 0, 0)


def write_wheel(index: Index, destination: Path) -> Path:
    """Check every artifact against its checksum, write the wheel into the folder `destination`, and return its path."""
    try:
        name, version = package.parse_name(index.package), package.parse_version(index.version)
    except (ValueError, TypeError) as error:
        raise ArtifactError(f"{index.folder / INDEX}: {error}") from None
    escaped = name.replace("-", "_")
    module, info = _MODULE_PREFIX + escaped, f"{escaped}-{version}.dist-info"

    files = {f"{module}/{INDEX}": index.dump()}
    for kernel in index.kernels:
        index.artifact(kernel)
        files[f"{module}/{kernel.stem}.json"] = (index.folder / f"{kernel.stem}.json").read_bytes()
        files[f"{module}/{kernel.stem}.cubin"] = index.cubin(kernel)

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("cubinery_aot", "templates/wheel"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    values = {
        "name": name,
        "version": version,
        "module": module,
        "tag": _TAG,
        "group": ENTRY_POINT_GROUP,
        "runtime_version": _runtime_version(),
    }
    for folder, file in ((module, "__init__.py"), (info, "METADATA"), (info, "WHEEL"), (info, "entry_points.txt")):
        files[f"{folder}/{file}"] = templates.get_template(f"{file}.j2").render(values).encode()
    files[f"{info}/RECORD"] = _record(files, f"{info}/RECORD")

    path = destination / f"{escaped}-{version}-{_TAG}.whl"
    write_atomically(path, _zip(files))
    return path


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

"""`doctor`: what a deployment has, what is wrong with it, and the fix. It needs nothing but click."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import click

from cubinery._device import driver
from cubinery._spec import architectures
from cubinery._store import discovery, tuning
from cubinery._store.artifact import Index
from cubinery.errors import Error
from cubinery_aot.cli import listing
from cubinery_aot.printing import counted, echo_json, echo_table, json_option


@dataclass
class _Findings:
    python: str = platform.python_version()
    bindings: str | None = None
    #: The newest CUDA that the driver supports.
    driver: str | None = None
    devices: list[dict[str, Any]] = field(default_factory=list)
    #: In order of precedence.
    packages: list[dict[str, Any]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(file_okay=False, path_type=Path))
@json_option
def doctor(folder: Path | None, as_json: bool) -> None:
    """Check the driver, the GPUs and the kernels, and say how to mend what is wrong.

    Without DIR, it checks the kernels that the runtime would find.
    """
    found = _Findings(bindings=driver.bindings_version())
    try:
        found.driver = driver.cuda_version()
        for ordinal in range(driver.call("cuDeviceGetCount")):
            name, capability = driver.identify(ordinal)
            found.devices.append({"name": name, "capability": capability})
    except Error as error:
        found.problems.append(str(error))
    _check_kernels(found, folder)

    if as_json:
        echo_json(asdict(found))
    else:
        rows = [("python", found.python), ("cuda-bindings", found.bindings or "none")]
        rows.append(("driver", f"supports CUDA {found.driver}" if found.driver else "none"))
        rows += [
            (f"GPU {i}", f"{it['name']}, {architectures.name(it['capability'])}") for i, it in enumerate(found.devices)
        ]
        for it in found.packages:
            built = (
                f"for {', '.join(it['archs'])}, CUDA {', '.join(it['cuda'])}" if it["cuda"] else "none of them whole"
            )
            tuned = f", tuned for the {', '.join(it['tuned_for'])}" if it["tuned_for"] else ""
            rows.append(
                (
                    f"{it['package']} {it['version']}",
                    f"{counted(it['kernels'], 'kernel')} {built}{tuned}, in {it['folder']}",
                )
            )
        echo_table(rows)
        click.echo("\n".join(f"problem: {problem}" for problem in found.problems) or "No problems.")
    if found.problems:
        raise SystemExit(1)


def _check_kernels(found: _Findings, folder: Path | None) -> None:
    try:
        folders = discovery.folders() if folder is None else [folder]
    except Error as error:
        found.problems.append(str(error))
        return
    if not folders:
        found.problems.append("found no kernels. Install a kernel wheel, or set CUBINERY_PATH to an artifact folder.")
    for each in folders:
        try:
            found.packages.append(_package(found, Index.read(each)))
        except Error as error:
            found.problems.append(str(error))
    archs = sorted({arch for package in found.packages for arch in package["archs"]})
    for name, capability in dict.fromkeys((it["name"], it["capability"]) for it in found.devices if archs):
        if not any(architectures.runs_on(arch, capability) for arch in archs):
            found.problems.append(
                f"the {name} is {architectures.name(capability)}, and the kernels are for {', '.join(archs)}. "
                "Build with its `arch` in the manifest."
            )


def _package(found: _Findings, index: Index) -> dict[str, Any]:
    versions, tuned_for = set(), []
    if index.unknown:
        found.problems.append(index.needs_upgrade)
    for kernel in index.kernels:
        try:
            versions.add(index.artifact(kernel).toolchain.get("cuda", "unknown"))
            index.cubin(kernel)
        except Error as error:
            found.problems.append(str(error))
    for name in index.tuning:
        tuned_for.append(str(tuning.parse(index.table(name), index.folder / name, skips_unknown=True)[0]))
    for version in sorted(versions):
        if found.driver and (reason := driver.too_old(index.package, version, found.driver)):
            found.problems.append(reason)
    return {
        **listing.package_data(index),
        "kernels": len(index.kernels),
        "archs": sorted({kernel.variant.arch for kernel in index.kernels}),
        "cuda": sorted(versions),
        "tuned_for": tuned_for,
    }

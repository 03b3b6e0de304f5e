"""`list` and `show`. They run in a deployment, so they need nothing but click."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from cubinery._spec.signature import Argument
from cubinery._store.artifact import Artifact, Index, IndexEntry
from cubinery_aot import folders
from cubinery_aot.printing import as_entry, counted, echo_json, echo_table, json_option
from cubinery_aot.verify import record


@click.command("list", epilog=folders.DEFAULT_HELP)
@folders.folder_argument
@json_option
def list_kernels(folder: Path | None, as_json: bool) -> None:
    """List kernels with their resource use and the GPUs on which they passed."""
    packages = []
    for index in folders.indexes_in(folder):
        passed = record.read(index.folder)
        kernels = [_kernel_data(kernel, passed) for kernel in index.kernels]
        packages.append({**package_data(index), "kernels": kernels})
    if as_json:
        echo_json({"packages": packages})
        return
    for package in packages:
        kernels = package["kernels"]
        click.echo(
            f"{package['package']} {package['version']}: {counted(len(kernels), 'kernel')} in {package['folder']}"
        )
        rows = [
            (k["name"], k["variant"]["arch"], *k["resources"].values(), k["cubin_bytes"], _hardware(k)) for k in kernels
        ]
        echo_table([("name", "arch", "registers", "spills", "shared", "size", "hardware"), *rows])


@click.command(epilog=folders.DEFAULT_HELP)
@click.argument("name")
@folders.folder_argument
@json_option
def show(name: str, folder: Path | None, as_json: bool) -> None:
    """Describe kernels in full, and check their files.

    NAME is a kernel's name, a manifest entry's name, or any part of a kernel's name.
    """
    shown = []
    for index, kernel in folders.kernels_named(name, folders.indexes_in(folder)):
        artifact = index.artifact(kernel)
        index.cubin(kernel)
        data = {
            **package_data(index),
            **_kernel_data(kernel, record.read(index.folder)),
            "cubin": f"{index.folder / kernel.stem}.cubin",
            "toolchain": artifact.toolchain,
            "signature": asdict(artifact.signature),
        }
        shown.append(data)
        if not as_json:
            _echo_kernel(data, artifact)
    if as_json:
        echo_json({"kernels": shown})


def package_data(index: Index) -> dict[str, Any]:
    return {"package": index.package, "version": index.version, "folder": str(index.folder)}


def _kernel_data(kernel: IndexEntry, passed: Mapping[record.Checksums, list[str]]) -> dict[str, Any]:
    return {
        "name": kernel.name,
        "entries": kernel.entries,
        "variant": kernel.variant.keys(),
        "resources": asdict(kernel.resources),
        "cubin_bytes": kernel.cubin_bytes,
        "cubin_sha256": kernel.cubin_sha256,
        "verified_on": passed.get(record.checksums_of(kernel), []),
    }


def _hardware(data: dict[str, Any]) -> str:
    return f"passed on {', '.join(data['verified_on'])}" if data["verified_on"] else "not run"


def _echo_kernel(data: dict[str, Any], artifact: Artifact) -> None:
    used = artifact.resources
    click.echo(data["name"])
    facts = [
        ("package", f"{data['package']} {data['version']}"),
        ("entries", ", ".join(data["entries"])),
        ("variant", as_entry(artifact.variant)),
        (
            "resources",
            f"{used.registers} registers, {used.spill_bytes} bytes spilled, {used.shared_bytes} bytes shared",
        ),
        ("cubin", f"{data['cubin']} ({data['cubin_bytes']} bytes)"),
        ("sha256", data["cubin_sha256"]),
        ("toolchain", ", ".join(f"{tool} {version}" for tool, version in artifact.toolchain.items())),
        ("hardware", _hardware(data)),
        ("arguments", ""),
    ]
    echo_table(facts, "  ")
    echo_table([(a.name, a.kind, a.dtype or "", _traits(a)) for a in artifact.signature.arguments], "    ")


def _traits(argument: Argument) -> str:
    traits = [
        argument.shape and f"shape ({', '.join(map(str, argument.shape))})",
        argument.stride and f"stride ({', '.join(map(str, argument.stride))})",
        argument.align > 1 and f"align {argument.align}",
        argument.nullable and "nullable",
        argument.zeroed and "zeroed",
        argument.divisibility > 1 and f"multiple of {argument.divisibility}",
        argument.value is not None and f"= {argument.value}",
    ]
    return ", ".join(str(trait) for trait in traits if trait)

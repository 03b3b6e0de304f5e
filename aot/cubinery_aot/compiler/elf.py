"""Reads what a cubin states about itself and its kernels."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from elftools.elf.elffile import ELFFile

from cubinery_aot.errors import BuildError

_FATBIN_MAGIC = b"\x50\xed\x55\xba"
# Record numbers in the `.nv.info` sections, and one in `.nv.compat`.
_FRAME_SIZE, _MIN_STACK_SIZE, _PARAM, _REGISTERS, _CUDA_VERSION, _LARGE_PARAM = 0x11, 0x12, 0x17, 0x2F, 0x37, 0x45
_ARCH_SPECIFIC = 0x09
#: From sm_90 on, a kernel's shared section starts with this much for the system's own use.
_RESERVED_SHARED_BYTES = 1024


@dataclass(frozen=True)
class Kernel:
    param_offsets: tuple[int, ...]
    param_sizes: tuple[int, ...]
    registers: int
    #: Spilled registers and local arrays, for each thread.
    stack_bytes: int
    #: Static only.
    shared_bytes: int


@dataclass(frozen=True)
class Cubin:
    data: bytes
    arch: str
    cuda: str
    kernels: dict[str, Kernel]


def read_fatbin(constants: Iterable[bytes]) -> Cubin:
    """The one cubin among a host module's constants."""
    images = []
    for fatbin in constants:
        offset = 16
        while fatbin.startswith(_FATBIN_MAGIC) and offset < len(fatbin):
            header, size = struct.unpack_from("<IQ", fatbin, offset + 4)
            images.append(fatbin[offset + header : offset + header + size])
            offset += header + size
    cubins = [image for image in images if image.startswith(b"\x7fELF")]
    if len(cubins) != 1:
        raise BuildError(f"the compiler made {len(cubins)} cubins, not one. The host function must launch a kernel.")
    return read_cubin(cubins[0])


def read_cubin(data: bytes) -> Cubin:
    elf = ELFFile(io.BytesIO(data))
    sections: dict[str, Any] = {section.name: section for section in elf.iter_sections()}

    def records(name: str) -> list[tuple[int, bytes]]:
        return list(_records(sections[name].data())) if name in sections else []

    symbols = [symbol.name for symbol in sections[".symtab"].iter_symbols()]
    usage: dict[str, dict[int, int]] = {}
    for key, value in records(".nv.info"):
        if key in (_REGISTERS, _FRAME_SIZE, _MIN_STACK_SIZE):
            symbol, amount = struct.unpack("<II", value)
            usage.setdefault(symbols[symbol], {})[key] = amount

    number, specific = _target(elf, dict(records(".nv.compat")))
    reserved = _RESERVED_SHARED_BYTES if number >= 90 else 0
    kernels, version = {}, 0
    for name, used in usage.items():
        params = []
        for key, value in records(f".nv.info.{name}"):
            if key in (_PARAM, _LARGE_PARAM):
                ordinal, offset, word = struct.unpack("<4xHHI", value)
                params.append((ordinal, offset, word >> 18 if key == _PARAM else word & 0xFFFF))
            elif key == _CUDA_VERSION:
                version = int.from_bytes(value, "little")
        shared = sections.get(f".nv.shared.{name}")
        kernels[name] = Kernel(
            param_offsets=tuple(offset for _, offset, _ in sorted(params)),
            param_sizes=tuple(size for _, _, size in sorted(params)),
            registers=used.get(_REGISTERS, 0),
            stack_bytes=max(used.get(_FRAME_SIZE, 0), used.get(_MIN_STACK_SIZE, 0)),
            shared_bytes=0 if shared is None else max(shared["sh_size"] - reserved, 0),
        )
    return Cubin(data, f"sm_{number}{'a' if specific else ''}", f"{version // 10}.{version % 10}", kernels)


def _target(elf: ELFFile, compatibility: dict[int, bytes]) -> tuple[int, int]:
    """The architecture's number, and whether it has the suffix `a`."""
    flags, abi = elf["e_flags"], elf["e_ident"]["EI_ABIVERSION"]
    if abi == 7:
        return flags & 0xFF, flags & 0x800
    if abi == 8:
        # CUDA 12 has the suffix in the flags, and CUDA 13 in a record.
        return flags >> 8 & 0xFF, flags & 0x8 or compatibility.get(_ARCH_SPECIFIC, b"\0")[0]
    raise BuildError(f"the cubin has ELF ABI version {abi}; this cubinery reads 7 and 8")


def _records(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each record is a format, a number and two bytes: the value itself or, in format 4, the size of what follows."""
    offset = 0
    while offset < len(data):
        form, key, size = struct.unpack_from("<BBH", data, offset)
        start, offset = (offset + 4, offset + 4 + size) if form == 4 else (offset + 2, offset + 4)
        yield key, data[start:offset]

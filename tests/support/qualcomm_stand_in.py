"""Stands in for Qualcomm's compiler under qemu: it answers tinygrad with binaries that tinygrad can take apart.

A shader's "machine code" is its OpenCL source, which the fake kernel driver can run. Nothing here is Qualcomm's.
"""

import hashlib
import re
import shlex
import struct
import sys

FIRST_ARGUMENT = 0x140  # among a launch's constants, where each argument that is no texture has eight bytes
_REGISTERS, _DESCRIPTION = 0x140, 0x200
_PADDING = 1 << 17  # more than a pipe holds


def parameters(source):
    """The kernel's name, and for each parameter "read_only", "write_only", "buffer" or "variable"."""
    name, listed = re.search(r"__kernel void (\w+)\((.*)\) {", source).groups()
    kinds = [
        each.split()[0] if "image2d_t" in each else "buffer" if "*" in each else "variable"
        for each in listed.split(",")
    ]
    return name, kinds


def binary(source):
    name, kinds = parameters(source)
    head = bytearray(-(-(_DESCRIPTION + 0x158 + len(name)) // 4) * 4)
    has_sampler = "read_only" in kinds
    head += bytes(8 * has_sampler)
    for index, kind in enumerate(kinds):
        role = {"read_only": 1, "write_only": 2}.get(kind, 0)
        head += struct.pack("8I", 32, 0, 0, FIRST_ARGUMENT // 4 + 2 * index, 0, 0, 0, role)
    head += bytes(_PADDING)
    shader = source.encode() + b"\0"
    fields = {0x34: _REGISTERS, 0xC0: len(head), 0x100: len(shader), 0x110: _DESCRIPTION}
    for offset, value in (fields | {_REGISTERS + 0x14: 16, _DESCRIPTION + 0xDC: has_sampler}).items():
        struct.pack_into("I", head, offset, value)
    return bytes(head) + shader


def install(folder, tinygrad):
    """As if that tinygrad had fetched the compiler into the home `folder`, whose bin/ has qemu. Gives the library."""
    (url,) = re.findall(r"fetch\('(.*?)'", (tinygrad / "tinygrad/runtime/support/compiler_qcom.py").read_text())
    archive = folder / ".cache/tinygrad/downloads" / hashlib.md5(url.encode()).hexdigest()
    library = archive.with_suffix(".extract") / "usr/lib/libllvm-qcom.so"
    library.parent.mkdir(parents=True)
    archive.touch()
    library.write_text("a stand-in")
    qemu = folder / "bin/qemu-aarch64-static"
    qemu.parent.mkdir()
    qemu.write_text(f"#!/bin/sh\nexec {shlex.join([sys.executable, '-P', __file__, str(library)])}\n")
    qemu.chmod(0o755)
    return library


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        is_broken = file.read() == "broken"
    while length := sys.stdin.buffer.read(4):
        source = sys.stdin.buffer.read(*struct.unpack("I", length)).decode()
        answer = b"" if is_broken else binary(source)
        sys.stdout.buffer.write(struct.pack("I", len(answer)) + answer)
        sys.stdout.buffer.flush()

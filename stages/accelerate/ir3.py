"""Makes the binaries of Mesa's compiler for Adreno GPUs repeatable."""

from typing import Any

from stages.accelerate import patches


def clear_addresses() -> None:
    """A binary begins with a copy of the compiler's own record, whose pointers mean nothing outside its process."""
    if not patches.COMPILE_IR3.exists():
        return
    from tinygrad.runtime.autogen import mesa  # slow to import

    compile_source = patches.COMPILE_IR3.current

    def without_addresses(compiler: Any, source: str) -> bytes:
        binary = bytearray(compile_source(compiler, source))
        record = mesa.struct_ir3_shader_variant.from_buffer(binary)
        for owner, pointer in (
            (record, "ir"),
            (record, "compiler"),
            (record, "const_state"),
            (record.imm_state, "values"),
        ):
            setattr(owner, pointer, None)
        return bytes(binary)

    patches.COMPILE_IR3.set(without_addresses)

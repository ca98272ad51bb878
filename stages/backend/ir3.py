"""Makes the binaries of Mesa's compiler for Adreno GPUs repeatable."""

from tinygrad.runtime.autogen import mesa
from tinygrad.runtime.support.compiler_mesa import IR3Compiler


def clear_addresses() -> None:
    """A binary begins with a copy of the compiler's own record, whose pointers mean nothing outside its process."""
    compile_source = IR3Compiler.compile

    def without_addresses(compiler: IR3Compiler, source: str) -> bytes:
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

    IR3Compiler.compile = without_addresses  # type: ignore[method-assign, assignment]

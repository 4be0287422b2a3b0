"""The source of an instruction's kernel, for people to read."""

from jitgrad.backends.cpu import routines, source, target, tuning
from jitgrad.backends.cpu.form import form_of
from jitgrad.backends.cpu.kernels import OWN_MODULES, epilogue_of
from jitgrad.backends.cpu.regions import regions
from jitgrad.lower.program import Fused, Matmul, Program, Routine

_NATIVE = "jitgrad.backends.cpu.native"


def source_of(program: Program, instruction: Fused | Matmul | Routine) -> str:
    """The generated source, with a note of what part is not generated."""
    number = program.instructions.index(instruction)
    for region in regions(program):
        if region.unrolls(number):
            return f"# Instructions {region.span[0]} to {region.span[-1]} are one function.\n{region}"
    if isinstance(instruction, Routine):
        module = OWN_MODULES.get(instruction.name, routines).__name__.rpartition(".")[2]
        return f"# Nothing is generated for {instruction.name}: its kernel is in {_NATIVE}.{module}.\n"
    if isinstance(instruction, Fused):
        return source.source_of(form_of(instruction, target.current()))
    variant = tuning.variant(instruction, target.current())
    note = f"# The {variant} {instruction.dtype} product of {_NATIVE}.matmul runs this on each strip of its result.\n"
    width = tuning.blocking(instruction, target.current()).column_block
    return note + source.source_of(epilogue_of(instruction, width)[1])

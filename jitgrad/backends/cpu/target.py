"""The processor that code is compiled for: the host, unless Numba's own settings name another."""

import functools
import os
import re
from typing import Any, NamedTuple

import llvmlite.binding as llvm

_PROBE = """
define void @probe(ptr %p) {
  %x = load <16 x float>, ptr %p
  %y = fadd <16 x float> %x, %x
  store <16 x float> %y, ptr %p
  ret void
}
"""


class Target(NamedTuple):
    """A processor, as LLVM names it, and its vectors."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # vector registers

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    @property
    def tile_vectors(self) -> int:
        """The width of the matmul's register tile, which leaves room for its six rows."""
        return self.registers // 8


def has_jit_link(triple: str) -> bool:
    """JITLink keeps a kernel's code and constants together. The older linker may put them any distance apart."""
    return "windows" not in triple


@functools.cache
def machine(triple: str, cpu: str, features: str) -> Any:
    """LLVM's code generator for a processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if has_jit_link(triple):
        placing = {"reloc": "pic", "codemodel": "small"}
    else:  # addresses of 64 bits, and ELF, since the unwind tables of Windows' own format have offsets of 32
        triple, placing = f"{triple}-elf", {"reloc": "static", "codemodel": "large"}
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, **placing)


def describe(triple: str, cpu: str, features: str) -> Target:
    """Asks LLVM which registers it would use, since a CPU's name alone may imply them."""
    assembly = machine(triple, cpu, features).emit_assembly(llvm.parse_assembly(_PROBE))
    used = set(re.findall("[xyz]mm", assembly))
    vector_bytes, registers = (64, 32) if "zmm" in used else (32, 16) if "ymm" in used else (16, 16 if used else 32)
    return Target(triple, cpu, features, vector_bytes, registers)


@functools.cache
def current() -> Target:
    """The target of every kernel in this process."""
    named = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if named else llvm.get_host_cpu_features().flatten())
    return describe(llvm.get_process_triple(), named or llvm.get_host_cpu_name(), features)

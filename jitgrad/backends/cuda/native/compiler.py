"""From a kernel's source to PTX, by Numba, and on to machine code. Neither step needs a GPU."""

import re

from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda

from jitgrad.backends.cuda.launch import SYMBOL, Kernel
from jitgrad.backends.cuda.native.kernels import WORDS, function_of


def ptx(kernel: Kernel, capability: tuple[int, int]) -> str:
    """The kernel's PTX, in which it has the name `SYMBOL`."""
    signature = tuple(WORDS[dtype] for dtype in kernel.dtypes)
    text, _ = cuda.compile_ptx(function_of(kernel.source), signature, cc=capability, launch_bounds=kernel.most_threads)
    if kernel.cluster > 1:
        text = text.replace(".maxntid", f".explicitcluster\n.reqnctapercluster {kernel.cluster}, 1, 1\n.maxntid")
    return text.replace(re.findall(r"\.entry (\w+)", text)[0], SYMBOL)


def assemble(text: str, capability: tuple[int, int]) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    options = LinkerOptions(arch="sm_{}{}".format(*capability), ptxas_options="-v", verbose=True, no_cache=True)
    linker = Linker(ObjectCode.from_ptx(text.encode()), options=options)
    return bytes(linker.link("cubin").code), linker.get_info_log()

"""The source of an instruction's kernels, for people to read. It needs no GPU."""

from jitgrad.backends.cuda import device
from jitgrad.backends.cuda.dispatch import plan
from jitgrad.backends.cuda.launch import Launch
from jitgrad.backends.cuda.mailbox import WORD
from jitgrad.backends.cuda.source import Place, fixed_launch
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.errors import BackendError
from jitgrad.lower.program import Buffer, Fused, Matmul, Program, Routine


def _locate(buffer: Buffer) -> Place:
    """Addresses are a kernel's arguments. Its source depends only on whether they move from call to call."""
    return Place(WORD * (buffer.kind in ("argument", "captured", "result") and not buffer.constant), buffer.offset)


def _largest_cluster() -> int:
    try:
        return device.shared().driver.largest_cluster
    except BackendError:
        return 1


def source_of(program: Program, instruction: Fused | Matmul | Routine) -> str:
    """Each kernel that the instruction launches, under its grid."""
    planner = Planner(program, _locate, WORD, _largest_cluster(), fixed_launch("begin_call", 0, 0, 0, 0))
    plan(instruction, planner)
    return "\n".join(
        f"# {work.blocks} blocks of {work.threads} threads\n{work.kernel.source}"
        if isinstance(work, Launch)
        else f"# A call to cuBLAS or cuSOLVER: {getattr(work, 'name', type(work).__name__)}\n"
        for work, _ in planner.take()[1:]
    )

"""Chooses how each instruction that computes becomes tasks."""

from jitgrad.backends.cuda import attention, routines, scatter
from jitgrad.backends.cuda.tasks import Planner
from jitgrad.graph.attention import OUTPUTS as ATTENTION
from jitgrad.lower.program import Fused, Matmul, Routine


def plan(instruction: Fused | Matmul | Routine, planner: Planner) -> None:
    """Adds the instruction's tasks."""
    if isinstance(instruction, Routine):
        (attention if instruction.name in ATTENTION else routines).plan(instruction, planner)
    elif isinstance(instruction, Fused) and instruction.reduced and instruction.steps[-1].op == "scatter":
        scatter.plan(instruction, planner)
    else:
        planner.compute(instruction)

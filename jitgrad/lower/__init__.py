"""Lowering: from a graph to a Program, the instruction list that every backend runs."""

from jitgrad.graph.node import Graph
from jitgrad.lower.arrange import arrange
from jitgrad.lower.bands import store_by_bands
from jitgrad.lower.control import Lowering
from jitgrad.lower.emit import emit
from jitgrad.lower.expand import Tuning, expand, split_reductions
from jitgrad.lower.forward import forward_reads
from jitgrad.lower.fuse import fuse
from jitgrad.lower.loops import move_out_of_loops
from jitgrad.lower.materialise import materialise
from jitgrad.lower.memory import plan_arena
from jitgrad.lower.program import Program
from jitgrad.lower.recompute import recompute
from jitgrad.lower.schedule import schedule
from jitgrad.lower.simplify import simplify


def _instructions(graph: Graph, tuning: Tuning, outermost: bool = False) -> Program:
    graph = move_out_of_loops(simplify(graph), batches_all=not tuning.counts_steps)
    graph = split_reductions(arrange(expand(forward_reads(graph), tuning)), tuning)
    work = materialise(graph, outermost and tuning.routines_fill_results)
    return emit(work, schedule(work, recompute(work, fuse(work))), Lowering(_instructions, tuning))


def lower(graph: Graph, tuning: Tuning) -> Program:
    program = _instructions(graph, tuning, outermost=True)
    store_by_bands(program)
    plan_arena(program, tuning.smallest_reused, tuning.held_back)
    return program

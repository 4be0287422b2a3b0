"""Lowering: from a graph to a Program, the instruction list that every backend runs."""

from jitgrad.graph.node import Graph
from jitgrad.lower.arrange import arrange
from jitgrad.lower.complex import in_real_numbers, mark_complex
from jitgrad.lower.emit import emit
from jitgrad.lower.expand import expand
from jitgrad.lower.forward import forward_reads
from jitgrad.lower.fuse import fuse
from jitgrad.lower.in_place import destinations, staged
from jitgrad.lower.lanes import with_short_axes_split
from jitgrad.lower.loops.bands import store_by_bands
from jitgrad.lower.loops.control import Lowering
from jitgrad.lower.loops.flattening import flattened
from jitgrad.lower.loops.motion import move_out_of_loops
from jitgrad.lower.loops.pruning import pruned
from jitgrad.lower.materialise import materialise
from jitgrad.lower.memory import plan_arena
from jitgrad.lower.program import Program
from jitgrad.lower.reassociate import reassociate
from jitgrad.lower.recompute import recompute
from jitgrad.lower.schedule import schedule
from jitgrad.lower.screens import with_screens_deferred
from jitgrad.lower.simplify import simplify
from jitgrad.lower.stages import after
from jitgrad.lower.stencils.inlining import with_stencils_fused
from jitgrad.lower.stencils.sweeps import with_sweeps_joined
from jitgrad.lower.streams import with_bands_joined
from jitgrad.lower.tuning import Tuning


def _instructions(graph: Graph, tuning: Tuning, outermost: bool = False) -> Program:
    """The passes that a whole program and the body of a loop or a branch both go through."""
    stored = destinations(graph) if tuning.shares_memory else {}
    graph = after("simplify", simplify(after("tracing", graph)))
    if outermost:
        graph = after("simplify", pruned(flattened(graph)))
    graph = after("simplify", reassociate(graph))
    graph = after("motion", move_out_of_loops(graph, tuning))
    if outermost and (program := staged(graph, stored, Lowering(_instructions, tuning))):
        return program
    graph = after("forward", forward_reads(graph))
    if tuning.splits_short_axes:
        graph = after("lanes", with_short_axes_split(graph))
    graph = after("expand", expand(graph, tuning))
    graph = after("arrange", arrange(graph))
    work = materialise(with_stencils_fused(graph) if tuning.masks_loads else graph, tuning, outermost)
    groups = with_bands_joined(work, recompute(work, with_sweeps_joined(work, fuse(work))))
    return emit(work, schedule(work, groups), Lowering(_instructions, tuning))


def lower(graph: Graph, tuning: Tuning) -> Program:
    """The graph as instructions, with every buffer numbered and every temporary placed."""
    real = in_real_numbers(graph)
    program = _instructions(with_screens_deferred(real) if tuning.branches_cheaply else real, tuning, outermost=True)
    mark_complex(program, graph)
    store_by_bands(program)
    plan_arena(program, tuning.smallest_reused, tuning.held_back)
    return program

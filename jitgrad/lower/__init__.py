"""Lowering: from a graph to a Program, the instruction list that every backend runs."""

from functools import partial

from jitgrad.graph.node import Graph
from jitgrad.lower.emit import emit
from jitgrad.lower.expand import Tuning, expand
from jitgrad.lower.forward import forward_reads
from jitgrad.lower.fuse import fuse
from jitgrad.lower.materialise import materialise
from jitgrad.lower.memory import plan_arena
from jitgrad.lower.program import Program
from jitgrad.lower.schedule import schedule
from jitgrad.lower.simplify import simplify


def _instructions(graph: Graph, tuning: Tuning) -> Program:
    work = materialise(expand(forward_reads(simplify(graph)), tuning))
    return emit(work, schedule(work, fuse(work)), partial(_instructions, tuning=tuning))


def lower(graph: Graph, tuning: Tuning) -> Program:
    program = _instructions(graph, tuning)
    plan_arena(program, tuning.smallest_reused)
    return program

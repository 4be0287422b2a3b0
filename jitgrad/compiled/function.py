"""`jit`: traces a function once for each kind of arguments, and from then on runs its Program."""

import collections
import contextlib
import functools
import gc
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from jitgrad import backends
from jitgrad.autodiff.wrapping import Wrapper, require_function
from jitgrad.backends import progress, toolchain
from jitgrad.backends.interface import Dynamic, Entry, Executable, Output, Signature, Static, decline
from jitgrad.compiled import inputs, outcomes
from jitgrad.compiled.effects import Effects
from jitgrad.compiled.entries import entries
from jitgrad.compiled.inputs import Input
from jitgrad.compiled.recording import Call, Parameters, record
from jitgrad.compiled.rollback import Rollback
from jitgrad.compiled.signatures import flatten_call, flatten_to_objects, is_dynamic, key_of
from jitgrad.errors import TraceError, error, user_line
from jitgrad.errors.tracebacks import trim
from jitgrad.follow import followed
from jitgrad.graph.node import Graph
from jitgrad.inspection.names import Names, function_name
from jitgrad.inspection.retracing import Retracing
from jitgrad.inspection.units import printable
from jitgrad.interop.arguments import MARK, Assumption, marked
from jitgrad.lower import lower
from jitgrad.lower.program import Check, Program
from jitgrad.trace import stream
from jitgrad.trace.assumptions import EVERYWHERE, Diverged, Site
from jitgrad.trace.assumptions import Assumption as Assumed
from jitgrad.trace.callback_log import running
from jitgrad.trace.guards import Guard
from jitgrad.trace.nests import Structure
from jitgrad.trace.scope import active

if TYPE_CHECKING:
    from jitgrad.inspection.listing import Listing
    from jitgrad.inspection.picture import Picture
    from jitgrad.inspection.profiling import Profile

MOST_SIGNATURES = 256  # beyond these, the least recently used trace is dropped
MOST_BYTES, FEWEST_SIGNATURES = 256 << 20, 4  # or beyond so much memory of the traces' own, down to the last few
MOST_VARIANTS = 4  # of one signature, which differ in what their guards expect


@dataclass(eq=False)
class _Trace:
    parameters: Parameters  # keeps static objects alive, so that no other takes the id in a key
    graph: Graph
    program: Program
    guards: list[Guard]
    output: Output
    names: Names
    effects: Effects | None
    inputs: list[Input]
    spoiled: Collection[Hashable]  # the places whose guards its own effects break
    reason: str | None  # why the call after it has to be traced too
    version: object = None  # of the settings that the next three were made under
    executable: Executable | None = None
    run: Callable[..., Sequence[Any]] = decline
    fast_paths: dict[tuple[type, ...], Any] = field(default_factory=dict)  # by the types of the leaves
    nbytes: int = 0
    listing: "Listing | None" = None

    @property
    def draws(self) -> bool:
        return stream.COUNTER in self.graph.writes

    @functools.cached_property
    def assumes(self) -> bool:
        """Whether a call can turn out to go another way."""
        return any(isinstance(x, Check) and isinstance(x.failure, Assumed) for x in self.program.instructions)

    def suits(self) -> bool:
        """Whether all outside is as it has to be."""
        return all(x.fits() for x in self.inputs) and all(guard.holds() for guard in self.guards)

    @functools.cached_property
    def must_wait(self) -> bool:
        """Whether a call has to see its program's checks pass before it returns."""
        return self.assumes or (
            self.effects is not None and any(isinstance(x, Check) for x in self.program.instructions)
        )

    def finished(self, results: Sequence[Any], call: Any, leaves: Sequence[Any]) -> Any:
        """The function's output, after its effects."""
        output = self.output.assemble(results)
        return output if self.effects is None else outcomes.applied(output, not self.is_asynchronous, call, leaves)

    @property
    def is_asynchronous(self) -> bool:
        return bool(self.executable and self.executable.IS_ASYNCHRONOUS)

    @functools.cached_property
    def is_enterable(self) -> bool:
        """An entry cannot tell a table's labels or whether arrays overlap, nor return NotImplemented as a result."""
        declines = any(x is not None and x.value is NotImplemented for x in self.output.leaves)
        if ((self.must_wait or self.program.undo) and self.is_asynchronous) or (self.effects and self.effects.writes):
            return False
        return not declines and not any(isinstance(guard.owner, Assumption) for guard in self.guards)

    def bind(self, backend: Any, workspace: Any, rollback: Rollback) -> None:
        """Compiles the program's kernels, and plans their work."""
        version, executable = entries.version, backend.Executable(self.program, workspace)
        self.executable, self.nbytes, self.fast_paths = executable, executable.nbytes, {}
        run = rollback.around(executable.run, [executable])
        self.run, self.version = stream.exclusive(run) if self.draws else run, version


Diverging = Mapping[_Trace, Site]  # the traces that a call has left, and where
_NONE: Diverging = {}


class _Found(NamedTuple):
    trace: _Trace
    arguments: list[Any]  # for its `run`
    parameters: Parameters  # of this call, whose leaves may have other types than those that were traced
    leaves: list[Any]
    structure: Structure
    is_new: bool


def _at_depth(depth: int, entry: Entry) -> Entry:
    return lambda args, kwargs: entry(args, kwargs) if running.depth == depth else NotImplemented


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Compiling makes many objects that live on, and Python would spend a fifth of the time searching them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Compiled(Wrapper):
    """A function compiled by `jit`."""

    def __init__(self, function: Callable[..., Any], backend: str) -> None:
        require_function(function, "jit")
        backends.require_known(backend)
        functools.update_wrapper(self, function, updated=())
        self.function, self.backend = function, backend
        self._recipe = Compiled, (function, backend), {}
        self._traces: collections.OrderedDict[Hashable, list[_Trace]] = collections.OrderedDict()
        self._flatten = flatten_call
        self._workspace: Any = None
        self._rollback, self._retracing = Rollback(), Retracing()
        self._locks: dict[int, Any] = collections.defaultdict(threading.RLock)  # by process: a fork may copy one held
        self._enter: Entry = decline  # tries the fast paths of the most recently used traces
        self._entered: list[Any] = []  # those paths
        self._warned: dict[Any, Any] = {}
        # A program that has stopped for a callback holds its memory, so a call from there goes to a copy of this.
        self._calls_back, self._depth = False, 0
        self._copies: dict[int, Compiled] = {}  # by the number of callbacks that they run inside

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if active.scope:
                return followed(self.function)(*args, **kwargs)
            enter = self._enter  # Python looks up an attribute faster than what may be a method
            try:
                output = enter(args, kwargs)
            except Diverged:
                output = NotImplemented
            return self._call(args, kwargs) if output is NotImplemented else output
        except Exception as failure:
            trim(failure)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._calls_back and (depth := running.depth) != self._depth:
            if depth not in self._copies:
                self._copies[depth] = Compiled(self.function, self.backend)
            return self._copies[depth](*args, **kwargs)
        diverged: dict[_Trace, Site] = {}
        while True:
            found = self._find_for(args, kwargs, bound=True, diverged=diverged)
            try:
                return self._run(found, (args, kwargs), is_other_way=bool(diverged))
            except Diverged as failure:
                site = diverged[found.trace] = failure.site
                if found.is_new and site is None:
                    return self._run_unchecked(found, (args, kwargs))
                if found.is_new and EVERYWHERE in diverged.values() and site is not EVERYWHERE:
                    raise
                if found.is_new and list(diverged.values()).count(site) > 1:
                    diverged[found.trace] = EVERYWHERE

    def _run(self, found: _Found, call: Any, is_other_way: bool) -> Any:
        trace, arguments, *_ = found
        if trace.effects and trace.effects.writes:
            trace.effects.writes.verify(found.leaves, arguments)
        if active.nans:
            return trace.finished(active.nans.run(trace.graph, trace.names, trace.run, arguments), call, found.leaves)
        results = trace.run(*arguments)
        if trace.must_wait:
            assert trace.executable
            trace.executable.finish()
        if is_other_way:  # the next call most likely goes this way too
            self._enter = decline
        if trace.is_enterable and not trace.reason:
            self._offer(found)
        return trace.finished(results, call, found.leaves)

    def _run_unchecked(self, found: _Found, call: Any) -> Any:
        """A test is so close that NumPy, which chose the way, and the program round it differently."""
        graph, backend = found.trace.graph, backends.load(self.backend)
        checks = [x for x in graph.checks if getattr(x.attributes.get("failure"), "site", True) is not None]
        executable = backend.Executable(lower(replace(graph, checks=checks), backend.TUNING), self._workspace)
        results = self._rollback.around(executable.run, [executable])(*found.arguments)
        return found.trace.finished(results, call, found.leaves)

    def _offer(self, found: _Found) -> None:
        """Has the entry take the later calls that are like this one."""
        trace, _, parameters, leaves, structure, _ = found
        kinds = tuple(x.kind for x in parameters if isinstance(x, Dynamic))
        with self._locks[os.getpid()]:
            assert trace.executable
            if kinds not in trace.fast_paths:
                if MARK in structure.children[1].keys:  # a path tests the type of every leaf anyway
                    args, kwargs = structure.unflatten(leaves)
                    del kwargs[MARK]
                    structure, parameters = self._flatten((args, kwargs))[1], parameters[:-1]
                if trace.inputs:
                    args, kwargs = structure.unflatten(leaves[: len(parameters)])
                    values = inputs.read(trace.inputs) or ()
                    structure = self._flatten((args, {**kwargs, inputs.KEYWORD: tuple(values)}))[1]
                    parameters = [*parameters, *map(inputs.parameter, values)]
                signature = Signature(self._flatten, structure, parameters, trace.guards, trace.output)
                trace.fast_paths[kinds] = trace.executable.fast_path(signature)
            path = trace.fast_paths[kinds]
            if path is None or (self._enter is not decline and any(x is path for x in self._entered)):
                return
            traces = (x for variants in reversed(self._traces.values()) for x in variants if x.version is trace.version)
            others = ((x, y) for x in traces for y in x.fast_paths.values() if y is not None and y is not path)
            # The entry tries the last path to match and then those after it, which suits calls that come in a cycle.
            recent = [(trace, path), *reversed([*itertools.islice(others, trace.executable.MOST_FAST_PATHS - 1)])]
            self._entered = [path for _, path in recent]
            entry = outcomes.entry(trace.executable, [(x.inputs if x.effects else None, y) for x, y in recent])
            entry = self._rollback.around(entry, [x.executable for x, _ in recent if x.executable])
            entry = _at_depth(self._depth, entry) if self._calls_back else entry
            entries.open(self, stream.exclusive(entry) if any(x.draws for x, _ in recent) else entry, trace.version)

    def program(self, *args: Any, **kwargs: Any) -> "Listing":
        """The instruction list for these arguments. Print it to read it. No kernel is compiled or run."""
        return self._listing(self._find_for(args, kwargs)[0])

    def _listing(self, trace: _Trace) -> "Listing":
        from jitgrad.inspection.listing import Listing

        trace.listing = trace.listing or Listing(trace.program, trace.names, self.backend)
        return trace.listing

    def draw(self, *args: Any, **kwargs: Any) -> "Picture":
        """A picture of the program for these arguments. It shows in a notebook, and `.save(path)` writes it."""
        return self.program(*args, **kwargs).draw()

    def profile(self, *args: Any, **kwargs: Any) -> "Profile":
        """The time, GFLOP/s and GB/s of each instruction, over several calls that leave every Variable as it was."""
        from jitgrad.inspection.profiling import profile

        trace, arguments, *_ = self._find_for(args, kwargs, bound=True)
        assert trace.executable
        return profile(self._listing(trace), trace.executable, arguments)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Traces, compiles and allocates for these arguments, as a first call does, and runs nothing."""
        self._find_for(args, kwargs, bound=True)

    def to_numba(self, *args: Any) -> Any:
        """A function that `@numba.njit` code can call, for arguments with the shapes and dtypes of these examples.

        Arguments and results are arrays, numbers, and tuples of them. Variables are read and written in place. As
        with Numba's own globals, whatever else the function reads is fixed now.
        """
        with toolchain.importable():
            import numba

            from jitgrad.backends.cpu.embedded import embedded

        if self.backend != "cpu":
            raise error(ValueError, f'to_numba needs backend="cpu", not {self.backend!r}')
        if numba.config.DISABLE_JIT:  # its callers are then Python
            return self
        leaves, structure = flatten_to_objects((args, {}))
        trace, paths = self._find(leaves, structure)[0], [path[1:] for path in structure.paths()]
        if trace.effects:
            advice = "keep its state in Variables, and print outside it"
            raise error(
                TraceError, f"Numba's code cannot call a function that prints or changes Python's objects: {advice}"
            )
        tuning = backends.load("cpu").TUNING._replace(can_undo=False)
        program = lower(trace.graph, tuning) if trace.program.undo else trace.program
        for buffer in program.of_kind("variable"):
            buffer.origin._storage.is_lendable = False
        return embedded(program, trace.parameters, paths, len(args), trace.output.assemble)

    def _find_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: bool = False, diverged: Diverging = _NONE
    ) -> _Found:
        """`_find`, for a call. A function that needs a dataclass's values gets the object itself."""
        leaves, structure = marked(self._flatten, args, kwargs)
        try:
            return self._find(leaves, structure, bound, diverged)
        except TraceError:
            objects, plain = marked(flatten_to_objects, args, kwargs)
            if plain != structure:
                self._flatten = flatten_to_objects
                with contextlib.suppress(TraceError):
                    return self._find(objects, plain, bound, diverged)
                self._flatten = flatten_call
            raise

    def _find(
        self, leaves: list[Any], structure: Structure, bound: bool = False, diverged: Diverging = _NONE
    ) -> _Found:
        """The trace that suits the leaves. A `bound` one is ready to run. None that has `diverged` suits."""
        backend = backends.load(self.backend)
        parameters: list[Dynamic | Static] = []
        arguments = []
        for leaf in leaves:
            if is_dynamic(leaf):
                arguments.append(backend.as_argument(leaf))
                parameters.append(Dynamic(type(leaf), arguments[-1].shape, arguments[-1].dtype))
            else:
                parameters.append(Static(leaf))
        key = structure, *map(key_of, parameters)
        with self._locks[os.getpid()]:
            variants = self._traces.get(key, [])
            trace = next((x for x in variants if x not in diverged and x.suits()), None)
            if variants:
                self._traces.move_to_end(key)
            if trace is None or (bound and trace.version is not entries.version):
                self._enter, self._entered = decline, []  # it would keep the traces that are dropped now
                with progress.shown(printable(function_name(self.function))), _collector_paused():
                    if trace is None:
                        trace = self._trace(backend, Call(structure, parameters, arguments, leaves), diverged, variants)
                        self._traces[key] = [trace, *variants][:MOST_VARIANTS]
                    if len(self._traces) > MOST_SIGNATURES:
                        self._traces.popitem(last=False)
                    if bound:
                        self._bind(trace, backend)
                if trace not in variants and not trace.reason:  # which has a warning of its own
                    self._retracing.note(key, trace.names, variants[0].names if variants else None)
            arguments += map(backend.as_argument, inputs.read(trace.inputs) or ())
        return _Found(trace, arguments, parameters, leaves, structure, trace not in variants)

    def _bind(self, trace: _Trace, backend: Any) -> None:
        self._workspace = self._workspace or backend.Workspace()
        trace.bind(backend, self._workspace, self._rollback)
        held = sum(x.nbytes for variants in self._traces.values() for x in variants)
        while held > MOST_BYTES and len(self._traces) > FEWEST_SIGNATURES:
            held -= sum(x.nbytes for x in self._traces.popitem(last=False)[1])

    def _trace(self, backend: Any, call: Call, diverged: Diverging, variants: list[_Trace]) -> _Trace:
        spoiled = variants[0].spoiled if variants else ()
        found = record(self.function, call, set(diverged.values()) - {None}, spoiled)
        places = [x.guard for x in found.inputs for _ in x.types]
        names = Names(self.function, call.structure, call.parameters, found.guards, found.cell_names, places)
        reason = found.reason
        if isinstance(reason, Guard):
            reason = f"the function changes `{names.guard(reason)}`, which it also reads"
        if reason and variants and variants[0].reason == reason and not diverged:
            message = printable(f"{reason}, so each call is traced again: do that outside the function")
            warnings.warn_explicit(message, RuntimeWarning, *user_line(), registry=self._warned)
        progress.stage("planning")
        program = lower(found.graph, backend.TUNING)
        if not self._calls_back and any(x.op == "host" for x in found.graph.checks):
            self._calls_back, self._depth, self._enter = True, running.depth, decline
        effects = found.effects, found.inputs, found.spoiled
        return _Trace(call.parameters, found.graph, program, found.guards, found.output, names, *effects, reason)


@overload
def jit(function: Callable[..., Any], backend: str = "cpu") -> Compiled: ...
@overload
def jit(function: None = None, backend: str = "cpu") -> Callable[[Callable[..., Any]], Compiled]: ...
def jit(function: Callable[..., Any] | None = None, backend: str = "cpu") -> Any:
    """Compiles `function` for a backend: "cpu", "cuda", or the plain reference "numpy". Also a decorator.

    Arguments and results may be nested dicts, lists, tuples and dataclasses. Arrays, lists of numbers, Python floats
    and NumPy scalars are run-time values. Ints, bools, strings, None and other objects select a trace, as do shapes
    and dtypes. Called while another function is traced or differentiated, it is inlined.
    """
    return functools.partial(jit, backend=backend) if function is None else Compiled(function, backend)

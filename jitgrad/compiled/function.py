"""`jit`: traces a function once for each kind of arguments, and from then on runs its Program."""

import collections
import contextlib
import functools
import gc
import importlib.util
import itertools
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from jitgrad import backends
from jitgrad.autodiff.wrapping import Wrapper, require_function
from jitgrad.backends import progress, toolchain
from jitgrad.backends.interface import Dynamic, Entry, Signature, Static, decline
from jitgrad.compiled import inputs, outcomes
from jitgrad.compiled.entries import entries
from jitgrad.compiled.families import Family, Parameters, family_key
from jitgrad.compiled.recording import Call, record
from jitgrad.compiled.rollback import Rollback
from jitgrad.compiled.signatures import flatten_call, flatten_to_objects, is_dynamic, parameter_key
from jitgrad.compiled.traces import Binding, Class, Sizes, Trace
from jitgrad.errors import TraceError, error, user_line
from jitgrad.errors.tracebacks import trim
from jitgrad.follow import followed
from jitgrad.graph.resizing import are_pinned
from jitgrad.inspection.names import Names, function_name
from jitgrad.inspection.retracing import Retracing
from jitgrad.inspection.units import printable
from jitgrad.interop.arguments import MARK, marked
from jitgrad.lower import lower
from jitgrad.trace import stream
from jitgrad.trace.assumptions import EVERYWHERE, Diverged, Site
from jitgrad.trace.callback_log import running
from jitgrad.trace.frames import with_room
from jitgrad.trace.guards import Guard
from jitgrad.trace.nests import Structure
from jitgrad.trace.scope import active

if TYPE_CHECKING:
    from jitgrad.inspection.listing import Listing
    from jitgrad.inspection.picture import Picture
    from jitgrad.inspection.profiling import Profile

MOST_SIGNATURES = 256  # beyond these, the least recently used trace is dropped
MOST_BYTES, FEWEST_SIGNATURES = 256 << 20, 4  # or beyond so much memory of the traces' own, down to the last few
MOST_VARIANTS = 4  # for the same arguments, which differ in what their guards expect
MOST_OF_FAMILY = 64  # traces with symbols, which differ in the sizes that they admit

Diverging = Mapping[Trace, Site]  # the traces that a call has left, and where
_NONE: Diverging = {}


class _Found(NamedTuple):
    trace: Trace
    binding: Binding | None
    arguments: list[Any]  # for its `run`
    sizes: Sizes  # of the trace's symbols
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
        self._traces: collections.OrderedDict[Hashable, list[Trace]] = collections.OrderedDict()
        self._families: dict[Hashable, Family] = {}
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
        diverged: dict[Trace, Site] = {}
        while True:
            found = self._find_for(args, kwargs, bound=True, fixed=bool(active.nans), diverged=diverged)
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
        trace, binding, arguments, sizes, *_ = found
        assert binding
        if (effects := trace.recording.effects) and (fault := effects.writes.fault(found.leaves, arguments)):
            raise error(*fault)
        if active.nans:
            results = active.nans.run(trace.recording.graph, trace.names, binding.run, arguments)
            return binding.finished(results, call, found.leaves, found.arguments)
        results = binding.run(*arguments, *(sizes if binding.sizes.symbols else ()))
        if binding.must_wait:
            binding.executable.finish()
        if is_other_way:  # the next call most likely goes this way too
            self._enter = decline
        if binding.is_enterable and not trace.reason:
            self._offer(found, binding)
        return binding.finished(results, call, found.leaves, found.arguments)

    def _run_unchecked(self, found: _Found, call: Any) -> Any:
        """A test is so close that NumPy, which chose the way, and the program round it differently."""
        assert found.binding
        graph, backend = found.trace.sizes.fixed(found.trace.recording.graph, found.sizes), backends.load(self.backend)
        checks = [x for x in graph.checks if getattr(x.attributes.get("failure"), "site", True) is not None]
        executable = backend.Executable(lower(replace(graph, checks=checks), backend.TUNING), self._workspace)
        results = self._rollback.around(executable.run, [executable])(*found.arguments)
        return found.binding.finished(results, call, found.leaves, found.arguments)

    def _signature(self, found: _Found, binding: Binding) -> Signature:
        recording, parameters = found.trace.recording, found.parameters
        leaves, structure = found.leaves, found.structure
        if MARK in structure.children[1].keys:  # a path tests the type of every leaf anyway
            args, kwargs = structure.unflatten(leaves)
            del kwargs[MARK]
            structure, parameters = self._flatten((args, kwargs))[1], parameters[:-1]
        if recording.inputs:
            args, kwargs = structure.unflatten(leaves[: len(parameters)])
            values = inputs.read(recording.inputs) or ()
            structure = self._flatten((args, {**kwargs, inputs.KEYWORD: tuple(values)}))[1]
            parameters = [*parameters, *map(inputs.parameter, values)]
        places = found.trace.places if binding.sizes.symbols else ()
        return Signature(self._flatten, structure, parameters, recording.guards, recording.output, places)

    def _bindings(self) -> Iterator[Binding]:
        """The most recently used come first."""
        return (x for variants in reversed(self._traces.values()) for trace in variants for x in trace.bindings)

    def _offer(self, found: _Found, binding: Binding) -> None:
        """Has the entry take the later calls that are like this one."""
        kinds, executable = tuple(x.kind for x in found.parameters if isinstance(x, Dynamic)), binding.executable
        with self._locks[os.getpid()]:
            if kinds not in binding.fast_paths:
                binding.fast_paths[kinds] = executable.fast_path(self._signature(found, binding))
            path = binding.fast_paths[kinds]
            if path is None or (self._enter is not decline and any(x is path for x in self._entered)):
                return
            bindings = (x for x in self._bindings() if x.version is binding.version)
            others = ((x, y) for x in bindings for y in x.fast_paths.values() if y is not None and y is not path)
            # The entry tries the last path to match and then those after it, which suits calls that come in a cycle.
            recent = [(binding, path), *reversed([*itertools.islice(others, executable.MOST_FAST_PATHS - 1)])]
            self._entered = [path for _, path in recent]
            entry = outcomes.entry(executable, [(x.trace.recording, y) for x, y in recent], self._flatten)
            entry = self._rollback.around(entry, [x.executable for x, _ in recent])
            entry = _at_depth(self._depth, entry) if self._calls_back else entry
            draws = any(x.trace.draws for x, _ in recent)
            entries.open(self, stream.exclusive(entry) if draws else entry, binding.version)

    def program(self, *args: Any, **kwargs: Any) -> "Listing":
        """The instruction list for these arguments. Print it to read it. No kernel is compiled or run."""
        return self._listing(self._find_for(args, kwargs).trace)

    def _listing(self, trace: Trace) -> "Listing":
        from jitgrad.inspection.listing import Listing

        trace.listing = trace.listing or Listing(trace.programs[0][0], trace.names, self.backend)
        return trace.listing

    def draw(self, *args: Any, **kwargs: Any) -> "Picture":
        """A picture of the program for these arguments. It shows in a notebook, and `.save(path)` writes it."""
        return self.program(*args, **kwargs).draw()

    def profile(self, *args: Any, **kwargs: Any) -> "Profile":
        """The time, GFLOP/s and GB/s of each instruction, over several calls that leave every Variable as it was."""
        from jitgrad.inspection.profiling import profile

        trace, binding, arguments, *_ = self._find_for(args, kwargs, bound=True)
        assert binding
        return profile(self._listing(trace), binding.executable, arguments)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Traces, compiles and allocates for these arguments, as a first call does, and runs nothing."""
        self._find_for(args, kwargs, bound=True, fixed=False)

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
        if trace.recording.effects:
            advice = "keep its state in Variables, and print outside it"
            raise error(
                TraceError, f"Numba's code cannot call a function that prints or changes Python's objects: {advice}"
            )
        program, tuning = trace.programs[0][0], backends.load("cpu").TUNING._replace(can_undo=False)
        program = lower(trace.recording.graph, tuning) if program.undo else program
        for buffer in program.of_kind("variable"):
            buffer.origin._storage.is_lendable = False
        return embedded(program, trace.parameters, paths, len(args), trace.recording.output.assemble)

    def to_onnx(
        self,
        path: str | os.PathLike[str],
        /,
        *args: Any,
        dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
        **kwargs: Any,
    ) -> None:
        """Writes an ONNX model of the function, for arguments like these examples and with the weights as they are now.

        The batch axis is free. `dynamic_axes` names the free axes outright, as in `{"x": {0: "batch", 1: "length"}}`.
        """
        if not importlib.util.find_spec("onnx"):
            raise error(ImportError, 'to_onnx needs the `onnx` extra, as in pip install ".[onnx]"')
        from jitgrad.compiled.exporting import to_onnx

        try:
            to_onnx(self.function, path, *marked(self._flatten, args, kwargs), dynamic_axes)
        except Exception as failure:
            trim(failure)
            raise

    def _find_for(self, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> _Found:
        """`_find`, for a call. A function that needs a dataclass's values gets the object itself."""
        leaves, structure = marked(self._flatten, args, kwargs)
        try:
            return self._find(leaves, structure, **options)
        except TraceError:
            objects, plain = marked(flatten_to_objects, args, kwargs)
            if plain != structure:
                self._flatten = flatten_to_objects
                with contextlib.suppress(TraceError):
                    return self._find(objects, plain, **options)
                self._flatten = flatten_call
            raise

    def _find(
        self,
        leaves: list[Any],
        structure: Structure,
        bound: bool = False,
        fixed: bool = True,
        diverged: Diverging = _NONE,
    ) -> _Found:
        """The trace that suits the leaves, and if it is `bound` its binding. None that has `diverged` suits.

        A `fixed` one has no symbols.
        """
        backend = backends.load(self.backend)
        parameters: list[Dynamic | Static] = []
        arguments = []
        for leaf in leaves:
            if is_dynamic(leaf):
                arguments.append(backend.as_argument(leaf))
                parameters.append(Dynamic(type(leaf), arguments[-1].shape, arguments[-1].dtype))
            else:
                parameters.append(Static(leaf))
        key, call = (structure, *map(parameter_key, parameters)), Call(structure, parameters, arguments, leaves)
        with self._locks[os.getpid()]:
            variants = self._variants(key, ())
            family, sizes = (None, ()) if fixed or variants else self._family(call)
            variants = self._variants((family, family.places), sizes) if family else variants
            trace = next((x for x in variants if x not in diverged and x.suits()), None)
            binding = trace.binding(sizes) if trace else None
            if trace is None or (bound and binding is None):
                self._enter, self._entered = decline, []  # it would keep the traces that are dropped now
                with progress.shown(printable(function_name(self.function))), _collector_paused():
                    trace = trace or with_room(self._trace, key, call, family, sizes, diverged, variants)
                    sizes = sizes if trace.places else ()
                    progress.stage("planning")
                    with_room(trace.lowered, sizes, backend)
                    binding = self._bind(trace, sizes, backend) if bound else None
                if trace not in variants and not trace.reason:  # which has a warning of its own
                    self._retracing.note(
                        key, trace.names, variants[0].names if variants else None, family.needed_at if family else None
                    )
            arguments += map(backend.as_argument, inputs.read(trace.recording.inputs) or ())
        return _Found(trace, binding, arguments, sizes, parameters, leaves, structure, trace not in variants)

    def _variants(self, key: Hashable, sizes: Sizes) -> list[Trace]:
        if key in self._traces:
            self._traces.move_to_end(key)
        return [x for x in self._traces.get(key, ()) if x.sizes.admits(*sizes)]

    def _family(self, call: Call) -> tuple[Family | None, Sizes]:
        """The call's family, if that has sizes which vary, and the call's own."""
        key = family_key(call.structure, call.parameters)
        family = self._families[key] = self._families.pop(key, Family(call.parameters))
        if len(self._families) > MOST_SIGNATURES:
            del self._families[next(iter(self._families))]
        sizes = family.sizes(call.parameters) if family.takes_symbols else ()
        return family if sizes else None, sizes

    def _bind(self, trace: Trace, sizes: Sizes, backend: Any) -> Binding:
        self._workspace = self._workspace or backend.Workspace()
        binding, kept = trace.bind(sizes, backend, self._workspace, self._rollback), list(self._bindings())
        held = sum(x.executable.nbytes for x in kept)
        while held > MOST_BYTES and len(kept) > FEWEST_SIGNATURES:
            held -= (dropped := kept.pop()).executable.nbytes
            dropped.trace.bindings.remove(dropped)
        return binding

    def _trace(
        self, key: Hashable, call: Call, family: Family | None, sizes: Sizes, diverged: Diverging, variants: list[Trace]
    ) -> Trace:
        """Makes a trace and keeps it. Whatever fails with symbols is traced again without them."""
        options = set(diverged.values()) - {None}, variants[0].recording.spoiled if variants else ()
        found = symbols = None
        if family:
            symbols, parameters = family.with_symbols(call.parameters, sizes)
            try:
                found = record(self.function, call._replace(parameters=parameters, symbols=symbols), *options)
            except Exception:
                symbols.is_open = False
            family.needed_at = symbols.needed_at
        admitted = Class.of(symbols if found else None)
        if found is None:
            found = record(self.function, call, *options)
            if family:
                family.takes_symbols = False
        elif symbols and are_pinned(symbols):
            found.graph, admitted = admitted.fixed(found.graph, sizes), Class.of(None)
        places = [x.guard for x in found.inputs for _ in x.types]
        names = Names(self.function, call.structure, call.parameters, found.guards, found.cell_names, places)
        reason = found.reason
        if isinstance(reason, Guard):
            reason = f"the function changes `{names.guard(reason)}`, which it also reads"
        if reason and variants and variants[0].reason == reason and not diverged:
            message = printable(f"{reason}, so each call is traced again: do that outside the function")
            warnings.warn_explicit(message, RuntimeWarning, *user_line(), registry=self._warned)
        if not self._calls_back and any(x.op == "host" for x in found.graph.checks):
            self._calls_back, self._depth, self._enter = True, running.depth, decline
        trace = Trace(
            call.parameters, found, names, reason, family.places if family and admitted.symbols else (), admitted
        )
        key = (family, trace.places) if trace.places else key
        kept = [x for x in self._traces.pop(key, ()) if x not in variants[MOST_VARIANTS - 1 :]]
        self._traces[key] = [trace, *kept][: MOST_OF_FAMILY if trace.places else MOST_VARIANTS]
        if len(self._traces) > MOST_SIGNATURES:
            self._traces.popitem(last=False)
        return trace


@overload
def jit(function: Callable[..., Any], backend: str = "cpu") -> Compiled: ...
@overload
def jit(function: None = None, backend: str = "cpu") -> Callable[[Callable[..., Any]], Compiled]: ...
def jit(function: Callable[..., Any] | None = None, backend: str = "cpu") -> Any:
    """Compiles `function` for a backend: "cpu", "cuda", or the plain reference "numpy". Also a decorator.

    Arguments and results may be nested dicts, lists, tuples and dataclasses. Arrays, lists of numbers, Python floats
    and NumPy scalars are run-time values. Bools, strings, None, other objects and dtypes select a trace. So does an
    int or the length of an axis, until it has had two values. Called while another function is traced or
    differentiated, it is inlined.
    """
    return functools.partial(jit, backend=backend) if function is None else Compiled(function, backend)

"""`jit`: traces a function once for each kind of arguments, and from then on runs its Program."""

import collections
import contextlib
import functools
import gc
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

from jitgrad import backends
from jitgrad.autodiff.wrapping import Wrapper, require_function
from jitgrad.backends import progress
from jitgrad.backends.interface import Dynamic, Executable, Static, decline
from jitgrad.compiled.recording import Parameters, record
from jitgrad.compiled.shortcuts import shortcuts
from jitgrad.compiled.signatures import flatten_call, flatten_to_objects, is_dynamic, key_of
from jitgrad.errors import TraceError, error, user_line
from jitgrad.errors.tracebacks import trim
from jitgrad.graph.node import Graph
from jitgrad.inspection.names import Names, function_name
from jitgrad.inspection.retracing import Retracing
from jitgrad.interop.arguments import marked
from jitgrad.lower import lower
from jitgrad.lower.program import Program
from jitgrad.trace import stream
from jitgrad.trace.guards import Guard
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
    assemble: Callable[[Sequence[Any]], Any]  # the function's output, from the program's results
    single: bool  # whether that is the one result itself
    names: Names
    era: object = None  # of the settings that the next three were made under
    executable: Executable | None = None
    run: Callable[..., Sequence[Any]] = decline
    shortcut: Callable[..., Any] = decline  # of the leaves
    nbytes: int = 0
    listing: "Listing | None" = None

    def bind(self, backend: Any, workspace: Any) -> None:
        """Compiles the program's kernels, and plans their work."""
        era, executable = shortcuts.era, backend.Executable(self.program, workspace)
        self.executable, self.nbytes = executable, executable.nbytes
        run, shortcut = executable.run, executable.shortcut(self.parameters, self.guards, self.single)
        if stream.COUNTER in self.graph.writes:
            run, shortcut = stream.exclusive(run), stream.exclusive(shortcut)
        self.run, self.shortcut, self.era = run, shortcut if self.single else _assembling(shortcut, self.assemble), era


def _assembling(shortcut: Callable[..., Any], assemble: Callable[[Sequence[Any]], Any]) -> Callable[..., Any]:
    def run(*leaves: Any) -> Any:
        results = shortcut(*leaves)
        return results if results is NotImplemented else assemble(results)

    return run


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
        self._retracing = Retracing()
        self._locks: dict[int, Any] = collections.defaultdict(threading.RLock)  # by process: a fork may copy one held
        # The last call's shortcut: taking the positional arguments as they come, or the leaves of one structure.
        self._direct: Callable[..., Any] = decline
        self._recent: tuple[Any, Callable[..., Any]] = None, decline
        self._warned: dict[Any, Any] = {}
        self._changed: str | None = None  # the outside data that the last trace both read and changed

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            if active.scope:
                return self.function(*args, **kwargs)
            if not kwargs:
                output = self._direct(*args)
                if output is not NotImplemented:
                    return output
            return self._call(args, kwargs)
        except Exception as failure:
            trim(failure)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = self._flatten((args, kwargs))
        recent, shortcut = self._recent
        if recent == structure and (output := shortcut(*leaves)) is not NotImplemented:
            return output
        trace, arguments, leaves, structure = self._find_for(args, kwargs, bound=True)
        if active.nans:
            return trace.assemble(active.nans.run(trace.graph, trace.names, trace.run, arguments))
        flat = not kwargs and len(leaves) == len(args) and all(leaf is arg for leaf, arg in zip(leaves, args))
        shortcuts.open(self, trace.era, trace.shortcut if flat else decline, (structure, trace.shortcut))
        return trace.assemble(trace.run(*arguments))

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
        from jitgrad.backends.cpu.embedded import embedded

        if self.backend != "cpu":
            raise error(ValueError, f'to_numba needs backend="cpu", not {self.backend!r}')
        leaves, structure = flatten_to_objects((args, {}))
        trace, paths = self._find(leaves, structure)[0], [path[1:] for path in structure.paths()]
        return embedded(trace.program, trace.parameters, paths, len(args), trace.assemble)

    def _find_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], bound: bool = False
    ) -> tuple[_Trace, list[Any], list[Any], Any]:
        """`_find`, and the leaves and structure. A function that needs a dataclass's values gets the object itself."""
        leaves, structure = marked(self._flatten, args, kwargs)
        try:
            return *self._find(leaves, structure, bound), leaves, structure
        except TraceError:
            objects, plain = marked(flatten_to_objects, args, kwargs)
            if plain != structure:
                self._flatten = flatten_to_objects
                with contextlib.suppress(TraceError):
                    return *self._find(objects, plain, bound), objects, plain
                self._flatten = flatten_call
            raise

    def _find(self, leaves: list[Any], structure: Any, bound: bool = False) -> tuple[_Trace, list[Any]]:
        """The trace that suits the leaves, and its arguments. A `bound` one is ready to run."""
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
            trace = next((x for x in variants if all(guard.holds() for guard in x.guards)), None)
            if variants:
                self._traces.move_to_end(key)
            if trace is None or (bound and trace.era is not shortcuts.era):
                with progress.shown(function_name(self.function)), _collector_paused():
                    if trace is None:
                        trace = self._trace(backend, structure, parameters)
                        self._traces[key] = [trace, *variants][:MOST_VARIANTS]
                    if len(self._traces) > MOST_SIGNATURES:
                        self._traces.popitem(last=False)
                    if bound:
                        self._bind(trace, backend)
                if trace not in variants and not self._changed:  # which has a warning of its own
                    self._retracing.note(key, trace.names, variants[0].names if variants else None)
        return trace, arguments

    def _bind(self, trace: _Trace, backend: Any) -> None:
        self._workspace = self._workspace or backend.Workspace()
        trace.bind(backend, self._workspace)
        held = sum(x.nbytes for variants in self._traces.values() for x in variants)
        while held > MOST_BYTES and len(self._traces) > FEWEST_SIGNATURES:
            held -= sum(x.nbytes for x in self._traces.popitem(last=False)[1])

    def _trace(self, backend: Any, structure: Any, parameters: Parameters) -> _Trace:
        found = record(self.function, structure, parameters, self._flatten)
        earlier, self._changed = self._changed, found.changed
        if earlier and earlier == found.changed:
            advice = "change it outside, or keep it in a Variable"
            message = f"the function changes `{earlier}`, so each call that does is traced again: {advice}"
            warnings.warn_explicit(message, RuntimeWarning, *user_line(), registry=self._warned)
        names = Names(self.function, structure, parameters, found.guards, found.cell_names)
        progress.stage("planning")
        program = lower(found.graph, backend.TUNING)
        return _Trace(parameters, found.graph, program, found.guards, found.assemble, found.single, names)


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

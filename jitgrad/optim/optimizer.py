"""What all optimizers share: finding gradients, preparing them, keeping state, and compiling a step."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from jitgrad.autodiff.transforms import loss_and_aux, variable_gradients
from jitgrad.compiled import Compiled
from jitgrad.errors import TraceError, error
from jitgrad.follow import followed
from jitgrad.graph.node import describe
from jitgrad.optim import accumulation, stored
from jitgrad.optim.clipping import Pairs, clip_grad_norm, clip_grad_value, summed
from jitgrad.optim.groups import Group, GroupView, checked_rate, is_group, read_rate, variables_in
from jitgrad.optim.ranges import require_count, require_positive, require_within
from jitgrad.optim.schedules import as_schedule
from jitgrad.optim.state import State
from jitgrad.optim.step_number import at_step
from jitgrad.trace.array import as_array
from jitgrad.trace.eager import scoped
from jitgrad.trace.holder import Holder
from jitgrad.trace.inputs import flatten
from jitgrad.trace.scope import active
from jitgrad.trace.sparse_gradient import handed_out
from jitgrad.trace.variable import Variable

SMALLEST_RATE = 1e-30  # a schedule that decays further would make float32 updates subnormal
SMALLEST_FACTOR = 1e-20  # of the base rate, which may itself be that small

_NOT_OPTIONS = {"variables", "params", "lr", "clip_norm", "clip_value", "accumulate", "reduce_gradients"}


def _keyed_paths(nest: Any) -> list[tuple[Any, ...]] | None:
    """Where the leaves are, if their order alone would not tell: a dict is flattened by its sorted keys."""
    paths = flatten(nest)[1].paths()
    return None if all(type(key) is int for path in paths for key in path) else paths


def _described(array: Any) -> str:
    return "absent" if array is None else describe(array.shape, array.dtype)


class Optimizer:
    """The base of optimizers. A subclass defines `update`, and keeps its options as attributes.

    `variables` is any nest of Variables and Modules, or a list of parameter groups. Left out, it is every trainable
    Variable that the loss depends on. A step averages the gradients of `accumulate` calls, limits their elements to
    `clip_value` and their global norm to `clip_norm`, and updates at the rate that `schedule` gives. All four are also
    attributes. `params` is PyTorch's name for `variables`, and its `foreach`, `fused` and `capturable` have no effect.
    """

    # Maps the (gradient, variable) pairs after accumulation and before clipping, as averaging over processes must.
    reduce_gradients: Callable[[Pairs], Pairs] | None = None

    def __init__(
        self,
        variables: Any = None,
        lr: float = 1e-3,
        *,
        schedule: Callable[..., Any] | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
        params: Any = None,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool | None = None,
    ) -> None:
        if params is not None and variables is not None:
            raise error(TypeError, "params is another name for variables: give only one of them")
        variables = params if variables is None else variables
        variables = list(variables) if isinstance(variables, Iterator) else variables
        # Compiled steps guard the public attributes, and are traced again when one changes.
        self.revision = [object()]
        self.groups: tuple[Group, ...] = ()
        self.variables: tuple[Variable, ...] | None = None
        self._state, self._first_rate = State(self.revision), require_within("lr", lr)
        self.schedule, self.clip_norm, self.clip_value, self.accumulate = schedule, clip_norm, clip_value, accumulate
        self._paths, self._names = None, {}
        if variables is None:
            self.groups = (Group((), Variable(self._first_rate, trainable=False), {}),)
        elif isinstance(variables, list | tuple) and variables and all(map(is_group, variables)):
            for group in variables:
                self._add_group(group)
        else:
            self._add_group({"params": variables})
            self._paths = _keyed_paths(variables)
            self._names = dict(variables.named_parameters()) if isinstance(variables, Holder) else {}
        if self.variables == ():
            raise error(ValueError, "an optimizer needs at least one Variable")

    def __setattr__(self, name: str, value: Any) -> None:
        # A changed option holds for every group. The first value is only a default: `__init__` makes groups before it.
        groups = vars(self).get("groups", ()) if name in vars(self) else ()
        super().__setattr__(name, self._checked(name, value))
        for group in groups:
            group.options.pop(name, None)

    def _checked(self, name: str, value: Any) -> Any:
        """The value to keep for an attribute or a group's option."""
        if name == "accumulate":
            if require_count(name, value) == 1 and self._state.pending:
                raise error(ValueError, "some gradients are still accumulated: set accumulate=1 just after an update")
            return int(value)
        if name in ("clip_norm", "clip_value") and value is not None:
            return require_positive(name, value)
        return as_schedule(value) if name == "schedule" and value is not None else value

    def _is_option(self, name: Any) -> bool:
        internal = name in _NOT_OPTIONS or name in ("groups", "revision") or hasattr(Optimizer, str(name))
        return not internal and not str(name).startswith("_") and hasattr(self, str(name))

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments that are kept as attributes."""
        classes = [x for x in type(self).__mro__ if issubclass(x, Optimizer)]
        names = (name for x in classes for name in inspect.signature(x.__init__).parameters)
        return {name: getattr(self, name) for name in names if self._is_option(name)}

    def _require_options(self, names: Iterable[str]) -> None:
        for name in names:
            if name != "name" and not self._is_option(name):
                known = ", ".join(["lr", *self._options(), "name"])
                raise error(ValueError, f"{name!r} is not an option of a group of {type(self).__name__}: use {known}")

    @contextlib.contextmanager
    def _as_group(self, group: Group) -> Iterator[None]:
        """Puts a group's options in place of the attributes, so that `update` need not know of groups."""
        self._require_options(group.options)
        attributes = vars(self)
        own = {name: attributes[name] for name in group.options if name in attributes}
        attributes.update(group.options)
        try:
            yield
        finally:
            for name in group.options.keys() - own.keys():
                del attributes[name]
            attributes.update(own)

    def _add_group(self, group: Mapping[str, Any]) -> None:
        found = list(variables_in(group["params"]))
        variables = tuple(variable for variable, _ in found)
        if not set(variables).isdisjoint(self.variables or ()):
            raise error(ValueError, f"a Variable of parameter group {len(self.groups)} is also in an earlier group")
        rate = Variable(require_within("lr", group.get("lr", self._first_rate)), trainable=False)
        options = {name: self._checked(name, x) for name, x in group.items() if name not in ("params", "lr")}
        self.groups += (Group(variables, rate, options),)
        self.variables = (*(self.variables or ()), *variables)
        self._paths, self._names = None, {}
        self._state.enlist((variable, name) for variable, name in found if name is not None)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Adds variables, as a dict of "params" and the options in which they differ. Compiled steps take them up."""
        if not is_group(param_group):
            raise error(TypeError, 'a parameter group is a dict of "params" and options')
        if self.variables is None:
            raise error(ValueError, "an optimizer that was given no variables has them all already")
        self._require_options(name for name in param_group if name not in ("params", "lr"))
        self._add_group(param_group)

    @property
    def param_groups(self) -> tuple[GroupView, ...]:
        """A dict for each group. A new `group["lr"]` needs no compile; another option traces the step again."""
        return tuple(GroupView(self, group) for group in self.groups)

    @property
    def lr(self) -> Any:
        """The base rate, a float (a traced one in compiled code). A new one holds for all groups, with no compile."""
        first, *others = (read_rate(group.rate) for group in self.groups)
        if others and (active.scope or set(others) != {first}):  # or `optimizer.lr *= 0.5` would level them
            raise error(ValueError, 'each group has its own rate: use group["lr"] for group in optimizer.param_groups')
        return first

    @lr.setter
    def lr(self, value: Any) -> None:
        for group in self.groups:
            group.rate.assign(checked_rate(value))

    @property
    def schedule_position(self) -> Any:
        """The number of updates made under a schedule. Set it to move in the schedule."""
        return as_array(self._state.position) if active.scope else int(self._state.position)

    @schedule_position.setter
    def schedule_position(self, value: int) -> None:
        self._state.position.assign(require_count("schedule_position", value, 0))

    @property
    def grad_norm(self) -> Any:
        """With `clip_norm`, the global norm of the last update's gradients before they were scaled. Otherwise NaN."""
        return as_array(self._state.norm) if active.scope else float(self._state.norm)

    def get_last_lr(self) -> list[Any]:
        """The rate of each group at the next update, with its schedule applied."""
        rates = scoped(lambda: [self._rate(group) for group in self.groups])()
        return rates if active.scope else list(map(float, rates))

    def _rate(self, group: Group) -> Any:
        schedule = group.options.get("schedule", self.schedule)
        if schedule is None:
            return as_array(group.rate)
        rate = as_array(at_step(schedule, as_array(self._state.position), as_array(group.rate))).astype(np.float64)
        if rate.shape:
            raise error(ValueError, f"a schedule must give one number, not an array of shape {rate.shape}")
        return np.where(abs(rate) < np.minimum(SMALLEST_RATE, SMALLEST_FACTOR * group.rate), 0, rate)

    def slot(self, variable: Variable, name: str, like: Any = None, initial: complex = 0) -> Variable:
        """State kept for a variable. It starts at `initial`, with the shape and dtype of the variable or of `like`."""
        return self._state.slot(variable, name, variable if like is None else like, initial)

    def count(self, variable: Variable) -> Any:
        """In `update`: the number of this update of the variable, from 1, as a float64 scalar."""
        return as_array(self._state.updates.advanced(variable))

    def update(self, variable: Variable, gradient: Any, lr: Any) -> None:
        """Assigns the variable and its slots their next values. `lr` is a float64 scalar."""
        raise NotImplementedError

    def compute_gradients(self, loss: Callable[..., Any], *batch: Any) -> Pairs:
        """A `(gradient, variable)` pair for each trainable variable that `loss(*batch)` depends on."""
        return self._gradients(lambda: followed(loss)(*batch), is_leaving=active.scope is None)

    @scoped
    def _gradients(self, loss: Callable[[], Any], is_leaving: bool) -> Pairs:
        pairs = self._differentiated(loss, has_aux=False)[1]
        return [(handed_out(*pair), pair[1]) for pair in pairs] if is_leaving else pairs

    def _differentiated(self, loss: Callable[[], Any], has_aux: bool) -> tuple[Any, Pairs]:
        output, pairs = variable_gradients(loss, self.variables, has_aux)
        used = {variable for _, variable in pairs}
        if any(x.superseded and x.trainable and x not in used for x in self.variables or ()):
            advice = "make the optimizer after astype, to, double or float"
            raise error(ValueError, f"a Module has replaced some of this optimizer's Variables: {advice}")
        return output, pairs

    @scoped
    def apply_gradients(self, pairs: Iterable[tuple[Any, Variable]]) -> None:
        """Updates each variable once, with the sum of its gradients, after any accumulation and clipping."""
        pairs = summed(pairs)
        for group in self.groups:
            self._require_options(group.options)
        places = {variable: i for i, group in enumerate(self.groups) for variable in group.variables}
        if len(self.groups) > 1 and any(variable not in places for _, variable in pairs):
            raise error(ValueError, "a gradient is for a Variable that is in none of the parameter groups")
        self._state.meet(variable for _, variable in pairs)
        update = functools.partial(self._update_groups, places)
        # A hook that averages over processes also has them all draw the same random numbers.
        with getattr(self.reduce_gradients, "around_update", contextlib.nullcontext)():
            if self.accumulate > 1:
                accumulation.accumulate(self._state, self.accumulate, pairs, self._prepared, update, self._advance)
            else:
                update(self._prepared(pairs))
                self._advance()

    def _prepared(self, pairs: Pairs) -> Pairs:
        if self.reduce_gradients is not None:
            pairs = summed(self.reduce_gradients(pairs))
        if self.clip_value is not None:
            pairs = clip_grad_value(pairs, self.clip_value)
        if self.clip_norm is not None:
            place = {variable: i for i, variable in enumerate(self._state.variables())}
            pairs, norm = clip_grad_norm(sorted(pairs, key=lambda pair: place[pair[1]]), self.clip_norm)
            self._state.norm.assign(norm)
        return pairs

    def _update_groups(self, places: dict[Variable, int], pairs: Pairs) -> None:
        grouped: dict[int, Pairs] = {}
        for pair in pairs:
            grouped.setdefault(places.get(pair[1], 0), []).append(pair)
        for i, members in grouped.items():
            rate = self._rate(self.groups[i])
            self._state.updates.advance_on_demand(variable for _, variable in members)
            with self._as_group(self.groups[i]):
                for gradient, variable in members:
                    followed(self.update)(variable, gradient, rate.copy())  # a rule may change its `lr` in place

    def _advance(self) -> None:
        if any(group.options.get("schedule", self.schedule) is not None for group in self.groups):
            self._state.position.assign(self._state.position + 1)

    def _own_variables(self) -> dict[str, Variable]:
        trained = set(self._state.variables())
        held = {name: x for name, x in vars(self).items() if isinstance(x, Variable)}
        return {name: x for name, x in held.items() if x not in trained}

    def _named_state(self) -> Iterator[tuple[str, Variable, Variable | None]]:
        """For listings: each Variable of the optimizer's own, after its role and before the variable that it serves."""
        yield from (("lr", group.rate, None) for group in self.groups)
        yield from self._state.named()

    def state_dict(self) -> dict[str, np.ndarray]:
        """Copies of all that training needs to resume bit for bit, as a flat dict of arrays."""
        state, attributes = self._state, {name: x.numpy() for name, x in self._own_variables().items()}
        groups = [
            stored.SavedGroup(len(set(x.variables)), float(x.rate), stored.storable(x.options)) for x in self.groups
        ]
        counts = int(state.position), int(state.pending)
        kind, options = type(self).__name__, stored.storable(self._options())
        return stored.encoded(stored.Saved(kind, options, groups, state.entries(), *counts, attributes))

    def _require_fit(self, saved: stored.Saved) -> None:
        if saved.kind != type(self).__name__:
            raise error(ValueError, f"the state is of the optimizer {saved.kind}, not {type(self).__name__}")
        sizes, own_sizes = [x.size for x in saved.groups], [len(set(x.variables)) for x in self.groups]
        if sizes != own_sizes and not (sizes == [0] and len(own_sizes) == 1):
            own = own_sizes if self.variables else "none: give it its variables"
            raise error(ValueError, f"the state has parameter groups of {sizes} variables, and this optimizer {own}")
        if saved.pending and self.accumulate == 1:
            raise error(ValueError, "the state holds accumulated gradients, but this optimizer has accumulate=1")
        for i, group in enumerate(saved.groups):
            require_within(f"'param_groups.{i}.lr'", group.rate)
        for options in (saved.options, *(group.options for group in saved.groups)):
            self._require_options(options)
            for name, value in options.items():
                self._checked(name, value)
        held = self._own_variables()
        for name in sorted(held.keys() | saved.attributes.keys()):
            found, wanted = _described(saved.attributes.get(name)), _described(held.get(name))
            if found != wanted:
                raise error(ValueError, f"'attributes.{name}' is {found} in the state, and {wanted} here")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes up a `state_dict()`, rates and options included, or raises and changes nothing.

        Compiled steps stay valid. The schedule itself, clipping and `accumulate` are not stored, and stay as they are.
        """
        if active.scope:
            raise error(TraceError, "load_state_dict cannot be traced: call it outside the compiled function")
        saved = stored.decoded(state_dict)
        self._require_fit(saved)
        self._state.restore(saved.entries)
        self._state.position.assign(saved.position)
        self._state.pending.assign(saved.pending)
        for name, variable in self._own_variables().items():
            variable.assign(saved.attributes[name])
        # An equal option keeps its object, which the guards of compiled steps know.
        vars(self).update({name: x for name, x in saved.options.items() if getattr(self, name) != x})
        for group, (_, rate, options) in zip(self.groups, saved.groups):
            group.rate.assign(rate)
            unstored = group.options.keys() - stored.storable(group.options).keys()
            options = {name: group.options[name] for name in unstored} | options
            if options != group.options:
                group.options.clear()
                group.options.update(options)

    def _paired(self, gradients: Any) -> Pairs:
        """The caller's own gradients, each with its trainable variable."""
        assert self.variables is not None
        if self._names and isinstance(gradients, dict):  # as `grad` gives them for a Module
            trainable = {name: variable for name, variable in self._names.items() if variable.trainable}
            if odd := (trainable.keys() - gradients.keys()) | (gradients.keys() - self._names.keys()):
                raise error(ValueError, f"jac must give a gradient for each trainable parameter, but differs in {odd}")
            return [(gradients[name], variable) for name, variable in trainable.items()]
        gradients = tuple(gradients) if type(gradients) is list else gradients  # a list of numbers would be one array
        leaves = flatten(gradients)[0]
        if len(leaves) != len(self.variables):
            raise error(ValueError, f"jac gave {len(leaves)} gradients for {len(self.variables)} variables")
        if _keyed_paths(gradients) != self._paths:
            raise error(ValueError, "jac must give its gradients in the structure of the optimizer's variables")
        return [(gradient, variable) for gradient, variable in zip(leaves, self.variables) if variable.trainable]

    def minimize(
        self,
        loss: Callable[..., Any],
        jac: Callable[..., Any] | bool | None = None,
        has_aux: bool = False,
        backend: str = "cpu",
    ) -> Compiled:
        """Compiles a step: it takes `loss`'s arguments, updates the variables, and returns the loss from before.

        With `has_aux`, `loss` returns `(value, aux)`, and so does the step. `jac` is the caller's own gradient, as in
        SciPy: a function of the same arguments that returns one gradient for each of the optimizer's variables, or
        True when `loss` returns `(value, gradients)`, or with `has_aux`, `((value, aux), gradients)`.
        """
        if not callable(loss):
            raise error(TypeError, f"minimize needs a function that computes the loss, not {type(loss).__name__}")
        if not (jac is None or isinstance(jac, bool) or callable(jac)):
            raise error(TypeError, f"jac must be a function or True, not {type(jac).__name__}")
        if jac and (self.variables is None or len(set(self.variables)) < len(self.variables)):
            raise error(ValueError, "with jac, give the optimizer its variables, each once, in the gradients' order")
        # Not a closure, which a deep copy would share: the copy's step would train the original's Variables.
        return Compiled(functools.partial(self._step, loss, jac, has_aux), backend)

    def _step(self, loss: Callable[..., Any], jac: Any, has_aux: bool, /, *args: Any, **kwargs: Any) -> Any:
        if not jac:
            output, pairs = self._differentiated(lambda: followed(loss)(*args, **kwargs), has_aux)
        else:
            both = (
                followed(loss)(*args, **kwargs)
                if jac is True
                else (followed(loss)(*args, **kwargs), followed(jac)(*args, **kwargs))
            )
            if not (isinstance(both, tuple | list) and len(both) == 2):
                raise error(TypeError, "with jac=True the loss must return a pair (value, gradients)")
            value, aux = loss_and_aux(both[0], has_aux)
            output, pairs = (value, aux) if has_aux else value, self._paired(both[1])
        if not pairs:
            raise error(ValueError, "the loss depends on none of the optimizer's trainable Variables")
        self.apply_gradients(pairs)
        return output

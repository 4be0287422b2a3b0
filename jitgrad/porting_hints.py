"""What to write in place of the names that PyTorch, TensorFlow and JAX have."""

import sys
from typing import Any, NoReturn

from jitgrad import nn, optim, random
from jitgrad.errors import error, explain_absence
from jitgrad.trace.variable import Variable

_TRAIN = "write step = optimizer.minimize(loss), and then step(x, y) takes the gradients and applies them"
_DEVICE = 'Variables follow the backend that uses them: pass backend="cuda" when compiling'
_BACKWARD_HOOK = "keep the output with a forward hook, and ask a tape for its gradient"


def _refuse_data(*operands: Any) -> NoReturn:
    advice = "write v.assign(x) or jg.stop_gradient(v), or make it an nn.Parameter"
    raise error(AttributeError, f"a plain Variable has no `data`: {advice}")


# With a setter, since `v.data = x` would otherwise only add an attribute.
Variable.data = property(_refuse_data, _refuse_data)  # type: ignore[attr-defined]
explain_absence(optim.Schedule, {"step": "an optimizer's schedule advances by itself; to step it, use optim.ByEpoch"})
explain_absence(optim.Optimizer, dict.fromkeys(("step", "zero_grad"), _TRAIN))
explain_absence(
    nn.Module, {"zero_grad": _TRAIN, "cuda": _DEVICE, "cpu": _DEVICE, "register_full_backward_hook": _BACKWARD_HOOK}
)
explain_absence(
    nn,
    {
        "functional": "the functions are in jitgrad.nn itself, as nn.relu is",
        "scaled_dot_product_attention": "use nn.attention(q, k, v, mask, causal)",
        "utils": "to clip gradients, give the optimizer clip_norm= or clip_value=",
        **dict.fromkeys(("ParameterList", "ParameterDict"), "a Module finds the Parameters in a plain list or dict"),
    },
)
explain_absence(
    optim,
    {
        "lr_scheduler": "the schedules are in jitgrad.optim itself, as in optim.Adam(schedule=optim.StepLR(1000))",
        "LBFGS": "optim.lbfgs(model, loss, x, y, maxiter=100) runs SciPy's to the end, with no closure",
    },
)
explain_absence(random, dict.fromkeys(("PRNGKey", "key", "split"), "draws take no key: call jg.random.seed(n)"))
explain_absence(
    sys.modules["jitgrad"],
    {
        **dict.fromkeys(("numpy", "tensor", "Tensor", "array", "zeros", "ones"), "use NumPy, or jg.Variable"),
        **dict.fromkeys(("jacfwd", "jacrev"), "use jg.jacobian"),
        **dict.fromkeys(("custom_vjp", "custom_jvp"), "use jg.custom_gradient"),
        "no_grad": "nothing is recorded outside jg.grad and a tape; inside them, use jg.stop_gradient",
        "lax": "use jg.scan, jg.cond, jg.while_loop and jg.stop_gradient",
        **dict.fromkeys(("compile", "function"), "use jg.jit"),
        "manual_seed": "use jg.random.seed",
    },
)

"""PyTorch's models as Modules.

    torch.nn.Module -> export -> translate -> steps of array code -> run, eagerly or in a trace

PyTorch is imported when the first model is.
"""

from typing import Any

from jitgrad.nn import Module


def from_torch(module: Any, /, *examples: Any, **keyword_examples: Any) -> Module:
    """A Module with the forward pass, `state_dict` keys and modes of a `torch.nn.Module`, and a copy of its weights.

    The examples are the arguments of one call, which is exported now, so that what cannot be imported is reported at
    once. A call of another kind or size, or in another mode, is exported when it is first made.
    """
    from jitgrad.pytorch.module import imported

    return imported(module, examples, keyword_examples)

"""Why a backward can't be had, in the same words for every framework."""

from collections.abc import Iterable

from ._declaration import Declaration


def refusal_of_backward(
    op: Declaration, gradient: Declaration | None, tracked: Iterable[str], remedy: str
) -> str | None:
    """`tracked` names the inputs that want a gradient, and `remedy` says how to untrack one."""
    if op.is_gradient:
        return f"{op.name} is a gradient, and ops have no second derivative"
    if gradient is None:
        return f"{op.name} has no gradient, as its library has no op {op.name}_grad"
    given = [param.name for param in gradient.outputs]
    for name in tracked:
        if f"{name}_grad" not in given:
            return (
                f"{op.name} has no gradient for {name}, which requires one; {remedy}, or give "
                f"{gradient.name} the output {name}_grad"
            )
    return None

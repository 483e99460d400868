"""Checking the arguments of the Python interface."""

import functools
import inspect
import reprlib
from collections.abc import Callable

import numpy as np
import pydantic

from pallas_ops.dispatch import Kernels, device_obstacle, dtype_obstacle
from scops.errors import UserError, as_user_errors
from scops.formats import resolve_dtype


def checked[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Arguments are converted if that loses nothing, as 3.0 to 3. Any mistake raises UserError."""
    validated = pydantic.validate_call(function)
    positions: dict[int | str, str] = dict(enumerate(inspect.signature(function).parameters))

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with as_user_errors():
                return validated(*args, **kwargs)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            name = positions.get(first["loc"][0], first["loc"][0])
            given = reprlib.repr(first["input"])
            raise UserError(f"{function.__name__}({name}={given}): {first['msg']}") from None

    return call


def compute_dtype(dtype: str, kernels: str) -> np.dtype:
    """The named dtype, once it is known that the kernels can run in it on this device."""
    resolved = resolve_dtype(dtype)
    is_named = Kernels(kernels) in (Kernels.PALLAS, Kernels.TRITON)
    if is_named and (obstacle := device_obstacle(kernels) or dtype_obstacle(resolved)):
        raise UserError(f"kernels: {kernels} {obstacle}")
    return resolved


def refuse_empty(**arguments: object) -> None:
    """An unset variable must not pass for an argument left out: the result would look right."""
    for name, value in arguments.items():
        if value == "":
            raise UserError(f"{name} is empty: give it a value")

"""Checking the arguments of the Python interface against their annotations."""

import functools
import inspect
import reprlib
from collections.abc import Callable

import pydantic

from scops.errors import UserError, as_user_errors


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

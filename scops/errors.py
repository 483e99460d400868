"""The one exception that stands for a user's mistake."""

import contextlib
from collections.abc import Iterator


class UserError(Exception):
    """Bad input. The command line prints its message alone and exits with status 2."""


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """The system, the kernels and JAX know nothing of UserError, but report mistakes too."""
    try:
        yield
    except OSError as error:
        if not error.filename:
            raise
        raise UserError(f"{error.filename}: {error.strerror}") from error
    except ValueError as error:
        from pallas_ops.dispatch import UnsupportedError  # It imports JAX.

        if not isinstance(error, UnsupportedError):
            raise
        raise UserError(str(error)) from error
    except RuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):  # JAX has no narrower type for it.
            raise
        advice = "quantize the model, or use smaller batches or fewer tokens"
        raise UserError(f"out of device memory; {advice}\n{error}") from error

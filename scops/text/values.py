"""The values in a row, as JSON, tables and Python spell them."""

import json
import math
from collections.abc import Mapping
from datetime import date, time, timedelta
from numbers import Number
from typing import Any
from uuid import UUID

from scops.errors import UserError


def normal_name(name: object) -> str:
    return str(name).strip("\ufeff \t\r\n\xa0").lower().replace(" ", "_")


def present(value: Any, what: str) -> dict[str, Any]:
    """The fields that have a value, by normal names. Tables fill the others with null or NaN."""
    if not isinstance(value, Mapping):
        raise UserError(f"{what} must be an object with named fields, not {shown(value)}.")
    return {
        normal_name(name): item.tolist() if hasattr(item, "tolist") else item  # from pandas
        for name, item in value.items()
        if item is not None and not (isinstance(item, float) and math.isnan(item))
    }


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    return value is None or (isinstance(value, list | tuple | dict) and not value)


def is_listed(value: Any) -> bool:
    """Whether it is a list, or a table's cell that starts like one."""
    return isinstance(value, list | tuple) or str(value).lstrip().startswith("[")


def as_text(value: Any, what: str) -> str:
    match value:
        case str():
            return value
        case bool():
            return json.dumps(value)
        case [*parts] if all(isinstance(part, Mapping) for part in parts):
            if kinds := [p.get("type") for p in parts if not isinstance(p.get("text"), str)]:
                raise UserError(f"{what} has a part of type {kinds[0]!r}, and only text is read.")
            return "".join(part["text"] for part in parts)
        case bytes():
            return value.decode(errors="surrogateescape")
        case Number() | date() | time() | timedelta() | UUID():
            return str(value)
    raise UserError(f"{what} must be text, not {shown(value)}.")


def unquoted(value: Any, demand: str) -> Any:
    """A table's cell holds a list or an object as JSON."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UserError(f"{demand}, or JSON for one: {error}.") from error


def as_list(value: Any, demand: str) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value := unquoted(value, demand), list | tuple):
        raise UserError(f"{demand}, not {shown(value)}.")
    return list(value)


def as_object(value: Any, demand: str) -> dict[str, Any]:
    if not isinstance(value := unquoted(value, demand), Mapping):
        raise UserError(f"{demand}, not {shown(value)}.")
    return dict(value)


def as_flag(value: Any) -> bool | None:
    """None for a value that is neither yes nor no."""
    try:
        return {1.0: True, 0.0: False}.get(float(value))
    except (OverflowError, TypeError, ValueError):
        return {"true": True, "false": False}.get(normal_name(value))


def shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    return json.dumps(value, default=str, ensure_ascii=False)[:40]

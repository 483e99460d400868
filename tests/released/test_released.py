"""A program written against 0.1.0 prints what it printed then. Never remake its records."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released import program

HERE = Path(__file__).parent
# The default targets are now dumped as `all`, which names the same layers in every model of 0.1.0.
RESPELLED = {"/config/dumped/0/lora/targets": ["all"]}


def recorded(part):
    return json.loads((HERE / f"{part}.json").read_text())


def differences(then, now, path=""):
    """An object may have gained fields, and a float may have moved by rounding."""
    then = RESPELLED.get(path, then)
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            yield from differences(value, now.get(key, "<missing>"), f"{path}/{key}")
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{path}/{index}")
    elif now != (pytest.approx(then, rel=1e-4, abs=1e-5) if isinstance(then, float) else then):
        yield f"{path}: {then!r} became {now!r}"


def broken_calls(then, now):
    """Why a call that suited the parameters `then` might not suit those of `now`."""
    today = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    takes_any = any(kind == "VAR_KEYWORD" for _, kind, _ in now)
    for place, (name, kind, default) in enumerate(then):
        if kind == "VAR_KEYWORD":
            continue  # The program itself passes each of these.
        if name not in today:
            if not (takes_any and kind == "KEYWORD_ONLY"):
                yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and today[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in ("required", today[name][2]) and (
            default != "optional" or today[name][2] == "required"
        ):
            yield f"{name} has another default"
    known = {name for name, _, _ in then}
    for name, kind, default in now:
        if name not in known and default == "required" and not kind.startswith("VAR"):
            yield f"{name} is newly required"


def test_every_name_parameter_and_flag_remains():
    then, now = recorded("signatures"), program.signatures()
    faults = [f"{name} is gone" for name in then["names"] if not exists(name)]
    for name in then["names"].keys() & now["names"].keys():
        faults += [
            f"{name}: {why}" for why in broken_calls(then["names"][name], now["names"][name])
        ]
    for name, flags in then["flags"].items():
        faults += [f"scops {name} {flag} is gone" for flag in set(flags) - set(now["flags"][name])]
    assert not faults, "\n".join(faults)


def exists(name):
    try:
        pkgutil.resolve_name(name)
    except AttributeError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("part", ["library", "commands"])
def test_the_program_prints_what_it_did(part, tmp_path):
    environment = os.environ | {
        "PYTHONPATH": str(HERE.parents[1]),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Compiling is most of the cost.
    }
    command = [sys.executable, HERE / "program.py", part]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    faults = list(differences(recorded(part), json.loads(done.stdout)))
    assert not faults, "\n".join(faults)

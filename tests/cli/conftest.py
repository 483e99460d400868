import io
import json
from typing import NamedTuple

import huggingface_hub.constants  # noqa: F401 (fixes its cache before XDG_CACHE_HOME moves)
import pytest

from scops.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def scops(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, whose JAX settings it leaves alone."""
    monkeypatch.setattr("scops.configure_jax", lambda: None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*args, piped=b"", typed=None):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(piped)) if typed is None else Terminal(typed)
        )
        with pytest.raises(SystemExit) as exit:
            main([str(arg) for arg in args])
        return Outcome(exit.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def llama(tiny_model):
    return tiny_model("llama")


@pytest.fixture(scope="session")
def reference(llama, transformers, torch):
    return transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)

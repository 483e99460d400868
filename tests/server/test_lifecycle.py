"""Starting, the key, a full queue, clients that leave, SIGTERM and an engine that dies."""

import contextlib
import json
import socket
from pathlib import Path

import openai
import pytest

import scops
from scops.cli import main
from tests.server.process import HOST, PATIENCE, serving, wait_until
from tests.tiny_models import TEXT

PATH, BODY = "/v1/completions", {"prompt": "The owl", "temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    (folder / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    settings = [
        f"model.source={tiny_model('qwen3-Q8_0.gguf')}",
        f"data.train={folder / 'text.txt'}",
    ]
    settings += ["train.steps=2", "train.batch_size=2", "data.seq_len=32", "optimizer.lr=0.1"]
    return scops.train(scops.load_config("lora", [*settings, f"out={folder / 'run'}"]))


@pytest.fixture
def steered(run, tmp_path):
    """It serves a LoRA run over a GGUF, and holds three rows."""
    options = "--batch-size", 1, "--max-queue", 2, "--cache-tokens", 256, "--api-key", "sesame"
    program = Path(__file__).with_name("steered.py"), tmp_path
    with serving(tmp_path / "log", run, *options, "--log-requests", program=program) as server:
        server.key = "sesame"
        yield server


def held(server, bodies):
    """Connections whose rows are in an engine that stands still."""
    server.log.with_name("hold").touch()
    connections = [server.send(PATH, BODY | body) for body in bodies]
    wait_until(lambda: rows_of(server) == len(bodies))
    return connections


def rows_of(server):
    return server.metric("scops_rows_waiting") + server.metric("scops_rows_running")


def is_listening(server):
    with contextlib.suppress(ConnectionError), socket.create_connection((HOST, server.port)):
        return True
    return False


@pytest.mark.slow
def test_a_day_of_serving_a_run(steered, run):
    expected = scops.load(run).generate("The owl", max_tokens=8)
    with steered.client as client:
        assert client.completions.create(model=str(run), **BODY).choices[0].text == expected
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="barley").models.list()
    assert "The owl" in steered.log.read_text()
    keyless = {"Authorization": ""}
    assert steered.ask(PATH, BODY, keyless).status == 401
    assert steered.ask("/metrics", headers=keyless).status == 401
    assert steered.ask("/health", headers=keyless).status == 200

    whole, streamed, patient = held(steered, [{}, {"stream": True}, {}])
    full = steered.ask(PATH, BODY)
    assert (full.status, full.headers["retry-after"]) == (429, "1")
    whole.close()
    streamed.close()
    wait_until(lambda: rows_of(steered) == 1)
    assert steered.ask(PATH, BODY | {"n": 4}).status == 400  # Waiting would not help.

    steered.process.terminate()
    wait_until(lambda: not is_listening(steered))
    steered.log.with_name("hold").unlink()
    assert json.load(patient.getresponse())["choices"][0]["text"] == expected
    assert steered.process.wait(PATIENCE) == 0


def test_no_request_outlives_the_engine(steered):
    endless = BODY | {"stream": True, "ignore_eos": True, "max_tokens": 2000}
    begun = steered.send(PATH, endless).getresponse()
    waiting = steered.send(PATH, BODY)
    steered.log.with_name("die").touch()
    last = json.loads(begun.read().split(b"data: ")[-1])
    assert last["error"]["code"] == "engine_failed"
    assert waiting.getresponse().status == steered.ask(PATH, BODY).status == 503
    health = steered.ask("/health")
    assert health.status == 503 and "the engine has failed" in health.text
    assert "the device is lost" in steered.log.read_text()
    steered.process.terminate()
    assert steered.process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--host", "0.0.0.0"], "give --api-key"),  # It is refused before any socket is made.
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key", "sesame", "--no-api-key"], "contradicts"),
        (["--adapter", "runs/lora"], "NAME=PATH"),
        (["--name", "owl", "--adapter", "owl=runs/lora"], "two models are named owl"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_read(options, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "no/such/model.gguf", "--port", "0", *options])
    assert cause in capsys.readouterr().err


def test_a_port_in_use(capsys):
    with socket.create_server((HOST, 0)) as own, pytest.raises(SystemExit, match="2"):
        main(["serve", "no/such/model.gguf", "--port", str(own.getsockname()[1])])
    assert "already in use" in capsys.readouterr().err

"""Naming a model on the Hub, through its real client and a mock of it on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from scops.errors import UserError
from scops.formats import hub as hub_module
from scops.formats import load_model, load_tokenizer
from scops.formats.load import open_model

API = re.compile(r"/api/models/owner/name(?:/(?P<kind>revision|tree)/(?P<revision>[^/]+))?")
FILE = re.compile(r"/owner/name/resolve/(?P<revision>[^/]+)/(?P<name>.+)")


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Hub(ThreadingHTTPServer):
    """Serves one repository, owner/name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits = {}
        self.revisions = {}
        self.downloaded = set()
        self.is_stalled = False
        self.closing = threading.Event()

    def publish(self, files, revision="main"):
        commit = digest(repr(sorted(files.items())).encode())
        self.commits[commit] = files
        self.revisions |= {revision: commit, commit: commit}
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        if hub.is_stalled:
            return hub.closing.wait()
        if not (match := API.fullmatch(path) or FILE.fullmatch(path)):
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.revisions.get(unquote(match["revision"] or "main"))):
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if match.re is FILE:
            name = unquote(match["name"])
            hub.downloaded.add(name)
            return self.reply(
                200, files[name], {"X-Repo-Commit": commit, "ETag": digest(files[name])}
            )
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": digest(content)}
            for name, content in files.items()
        ]
        info = {"id": "owner/name", "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(tree if match["kind"] == "tree" else info).encode(), {})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


def family(source):
    return open_model(source).config.architecture


def test_a_hub_id_downloads_only_what_is_needed(hub, tiny_model):
    files = files_of(tiny_model("llama")) | {"LICENSE": b"Apache"}
    others = ["consolidated.safetensors", "pytorch_model.bin", "modeling.py", "onnx/config.json"]
    hub.publish(files | dict.fromkeys(others, b"x"))
    assert load_tokenizer("owner/name").vocab_size == 512
    assert hub.downloaded == files.keys() - {"model.safetensors"}
    loaded = load_model("owner/name")
    assert loaded.source == "owner/name"
    assert loaded.fingerprint == open_model(tiny_model("llama")).fingerprint()
    assert hub.downloaded == files.keys()


def test_another_architecture_is_refused_before_its_weights_download(hub, edited_folder):
    hub.publish(files_of(edited_folder(model_type="gpt2")))
    with pytest.raises(UserError, match="'gpt2' is not supported"):
        load_model("owner/name")
    assert "model.safetensors" not in hub.downloaded


def test_one_file_of_weights_wins_over_a_stale_index(hub, tiny_model):
    files = files_of(tiny_model("llama"))
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00001.safetensors"}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.publish(files)
    assert family("owner/name") == "llama"
    files["model-00001-of-00001.safetensors"] = files.pop("model.safetensors")
    hub.publish(files)
    assert family("owner/name") == "llama"


def test_a_revision_and_a_folder_can_be_named(hub, tiny_model):
    hub.publish(files_of(tiny_model("llama")) | files_of(tiny_model("qwen2"), "small/v1/"))
    commit = hub.publish(files_of(tiny_model("qwen3"), "next/"), "refs/pr/1")
    assert family("owner/name:small/v1") == family("owner/name@main:small/v1/") == "qwen2"
    assert "model.safetensors" not in hub.downloaded
    assert family("owner/name@refs/pr/1:next") == family(f"owner/name@{commit}:next") == "qwen3"
    assert family("owner/name@main") == "llama"
    with pytest.raises(UserError, match="owner/name@v9 names no branch, tag or commit"):
        load_model("owner/name@v9")


def test_a_gguf_is_named_by_its_file_or_its_type(hub, tiny_model):
    content = tiny_model("llama-Q8_0.gguf").read_bytes()
    others = ["mmproj-Q8_0", "mtp-owl-Q8_0", "owl-BF16", "owl-IQ4_XS", "a/owl-Q2_K", "b/owl-Q2_K"]
    hub.publish({"owl.q8_0.gguf": content} | {f"{name}.gguf": b"x" for name in others})
    assert family("owner/name:Q8_0") == family("owner/name:owl.q8_0.gguf") == "llama"
    for source, message in [
        ("owner/name", "write owner/name:FILE.gguf or owner/name:TYPE for one of a/owl-Q2_K"),
        ("owner/name:absent.gguf", "has no file, folder or type absent.gguf"),
        ("owner/name:../owl.q8_0.gguf", "has no file"),
        ("owner/name:F16", "has no file, folder or type F16"),
        ("owner/name:Q2_K", "several Q2_K files"),
        ("owner/other", "neither a local path nor a model on the Hugging Face Hub"),
    ]:
        with pytest.raises(UserError, match=message):
            load_model(source)
    assert hub.downloaded == {"owl.q8_0.gguf"}


def test_every_shard_of_a_gguf_is_downloaded(hub, shards):
    names = [f"Q8_0/{shard.name.replace('tiny', 'tiny-Q8_0')}" for shard in shards]
    hub.publish({name: shard.read_bytes() for name, shard in zip(names, shards, strict=True)})
    assert family("owner/name:Q8_0") == family(f"owner/name:{names[1]}") == "llama"


def test_an_adapter_is_fetched_without_the_model_beside_it(hub, edited_folder, peft, transformers):
    folder = edited_folder()
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"]))
    adapted.save_pretrained(folder.with_name("adapter"))
    hub.publish(files_of(folder) | files_of(folder.with_name("adapter")))
    assert load_model(folder, adapter="owner/name").lora.rank == 4
    assert "model.safetensors" not in hub.downloaded
    assert load_model("owner/name").lora.rank == 4


def test_a_hub_that_never_answers_gives_way_to_the_cache(hub, tiny_model, monkeypatch, caplog):
    gguf = {"owl-Q8_0.gguf": tiny_model("llama-Q8_0.gguf").read_bytes()}
    hub.publish(files_of(tiny_model("qwen2")) | gguf)
    sources = ["owner/name", "owner/name:Q8_0"]
    assert list(map(family, sources)) == ["qwen2", "llama"]
    hub.is_stalled = True
    monkeypatch.setattr(hub_module, "WAIT_SECONDS", 0.1)
    monkeypatch.setattr(hub_module, "WAIT_SECONDS_IF_CACHED", 0.1)
    assert list(map(family, sources)) == ["qwen2", "llama"]
    assert "Using the cached copy of owner/name" in caplog.text
    with pytest.raises(UserError, match="the cached copy of owner/name has no file"):
        load_model("owner/name:Q4_K_M")
    with pytest.raises(UserError, match="could not be downloaded"):
        load_model("owner/other")

    caplog.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (family("owner/name"), caplog.text) == ("qwen2", "")


def test_a_mistyped_path_that_looks_like_a_hub_id_gets_the_nearest_name(hub, tmp_path, monkeypatch):
    (tmp_path / "models/llama").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"^models/lama does not exist\. Did you mean models/llama"):
        load_model("models/lama")

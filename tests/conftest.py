"""What a test may need. A missing need skips the test. In CI, only the GPU may be missing."""

import gc
import hashlib
import importlib
import importlib.metadata
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from tests import tiny_models

ROOT = Path(__file__).resolve().parents[1]
SHARED = (ROOT.parent / "shared").resolve()

# Pallas's interpreter parks each waiting warpgroup on one of XLA's CPU threads.
# With one thread for each core, it can hang.
os.environ.setdefault("PJRT_NPROC", "16")

# Compiling is most of the cost. On a GPU, XLA would spend minutes timing ways to compute each
# test's references. On a CPU, it would optimize programs that run for a millisecond.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    if shutil.which("nvidia-smi")
    else "--xla_backend_optimization_level=0",
)

# Workers, the processes that tests start and later runs all share what one has compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".pytest_cache" / "d" / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

# The workers fill the cores, so the threads of torch and NumPy would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# By default the collector keeps walking the million objects of JAX, torch and transformers.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if "gpu" in item.fixturenames or backend in ("gpu", "cudnn", "triton"):
            item.add_marker("gpu")
        if backend == "interpreted" or "llama_cpp" in item.fixturenames:
            item.add_marker("slow")


@pytest.fixture(scope="module", autouse=True)
def room_for_programs():
    """Each program that JAX keeps has memory mappings, and past 65,530 Linux refuses more.

    The worker then crashes. One file of tests can add 10,000.
    """
    yield
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
        importlib.import_module("jax").clear_caches()
        gc.collect()


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def oracle(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"needs {name}, from the dependency group `oracles`")


@pytest.fixture(scope="session")
def gpu():
    from pallas_ops.dispatch import device_obstacle

    if obstacle := device_obstacle("pallas"):
        pytest.skip(obstacle)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "models").is_dir():
        missing("needs the reference models and data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def torch():
    return oracle("torch")


@pytest.fixture(scope="session")
def transformers(torch):
    return oracle("transformers")


@pytest.fixture(scope="session")
def peft(transformers):
    return oracle("peft")


@pytest.fixture(scope="session")
def tiny_model(request, tmp_path_factory):
    """The path of a tiny random model, which a test must not change.

    A name of `tiny_models.CONFIGS`, such as "qwen3", gives a folder saved by transformers. With a
    type, as in "qwen3-Q8_0.gguf", it gives Scops's export of that folder. "text.txt" is a text.
    """
    try:
        recipe = Path(tiny_models.__file__).read_text() + importlib.metadata.version("transformers")
    except ImportError:
        missing("needs transformers, from the dependency group `oracles`")
    # Workers share this run's exports. The folders owe nothing to Scops, so they outlast the run.
    scratch = tmp_path_factory.getbasetemp()
    exports = scratch.parent if hasattr(request.config, "workerinput") else scratch
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:12]
    cache = getattr(request.config, "cache", None)
    folders = cache.mkdir(f"tiny-models-{digest}") if cache else exports

    def make(name, path):
        if name == "text.txt":
            path.write_text(tiny_models.TEXT, encoding="utf-8")
        elif name.endswith(".gguf"):
            from scops.export import export_model
            from scops.formats import load_model

            family, _, kind = path.stem.rpartition("-")
            export_model(load_model(find(family)), path, quantize=kind)
        else:
            tiny_models.save_model(name, path)

    def find(name):
        path = (exports if name.endswith(".gguf") else folders) / name
        with FileLock(f"{path}.lock"):
            if not path.exists():
                with tempfile.TemporaryDirectory(dir=path.parent) as draft:
                    make(name, Path(draft, name))
                    Path(draft, name).rename(path)
        return path

    return find


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder that holds llama.cpp's programs."""
    if not (program := shutil.which("llama-quantize")):
        missing("needs llama.cpp's programs on the PATH")
    return Path(program).parent


@pytest.fixture(scope="session")
def llama_cpp_source():
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        missing("needs LLAMA_CPP_SOURCE, a copy of llama.cpp's source with its vocabularies")
    return Path(source)


@pytest.fixture(scope="session")
def smollm2():
    """A local folder with SmolLM2-135M-Instruct."""
    from huggingface_hub import hf_hub_download

    described = "config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"
    try:
        for name in (*(f"{name}.json" for name in described), "model.safetensors"):
            path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)
        return Path(path).parent
    except Exception as error:  # The hub's client has no common base for its network errors.
        missing(f"needs the network, to download SmolLM2: {error}")

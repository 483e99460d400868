"""Process-wide settings for JAX. They must be made before it first touches a device."""

import contextlib
import os
from pathlib import Path

# XLA would time its own matmuls against cuBLAS's for every shape, which makes compiling slow.
CUBLAS_ONLY = {"xla_gpu_enable_triton_gemm": False}


def cache_folder() -> Path:
    """Where Scops keeps what it can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "scops"


def host_memory() -> int:
    """The bytes of this machine's memory, or of its container's if that is less."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return physical


def configure_jax() -> None:
    """Keep compiled programs between runs, and use the whole GPU. The user's own settings win."""
    import jax

    # Memory is taken in one piece, which cannot fragment. The rest is for CUDA's own use.
    # The setting has two names, and JAX refuses to find both.
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.94")
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # The default, but Triton 3.9 warns.
    settings = {
        "jax_compilation_cache_dir": str(cache_folder() / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.1,
        # A Mosaic kernel's cache key holds source locations: leave out folders and callers.
        "jax_hlo_source_file_canonicalization_regex": r".*[/\\]",
        "jax_traceback_in_locations_limit": 0,
    }
    for name, value in settings.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)

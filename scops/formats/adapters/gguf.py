"""llama.cpp's LoRA adapters."""

from itertools import product
from pathlib import Path

from model import ModelConfig
from model.families.fields import Fields
from model.lora import EMBEDDING
from scops.formats.adapters.contents import (
    Adapter,
    FactorFormat,
    adaptable_matrices,
    at_one_rank,
    completed,
    refuse_left_over,
)
from scops.formats.gguf.file import read_gguf
from scops.formats.gguf.layout import gguf_name
from scops.formats.loaded import LoadedModel
from scops.formats.parameters import ParamPath, StoredTensor

TEMPLATE = "tokenizer.chat_template"


def gguf_factors(config: ModelConfig) -> FactorFormat:
    def name(path: ParamPath) -> str:
        *module, factor = path
        if module == [EMBEDDING]:  # llama.cpp looks its tokens up in `lora_a`.
            factor = "b" if factor == "a" else "a"
        return f"{gguf_name((*module, 'weight'), config)}.lora_{factor}"

    return FactorFormat(name, config.family.gguf.layout, transposed=((EMBEDDING, "a"),))


def read_gguf_adapter(path: Path, model: LoadedModel) -> Adapter:
    """Raises ValueError."""
    config = model.config
    file = read_gguf(path)
    fields = Fields(file.metadata)
    if (
        fields.get("general.type", str, "") != "adapter"
        or fields.get("adapter.type", str) != "lora"
    ):
        raise ValueError("this GGUF holds no LoRA adapter")
    architecture = fields.get("general.architecture", str)
    if architecture != config.family.gguf.name:
        raise ValueError(f"it is for a {architecture} model, not a {config.architecture} one")
    for key, value in file.metadata.items():
        if key.endswith(("alora.invocation_tokens", "use_rslora")) and value is not False:
            raise ValueError(f"{key} is not supported")

    tensors = _separated(dict(file.tensors), config)
    factors = gguf_factors(config).take_factors(tensors, config)
    refuse_left_over(tensors, factors)
    alpha = fields.get("adapter.lora.alpha", float, 0.0)  # To llama.cpp, none is a scale of 1.
    alphas = {path[:-1]: alpha or float(len(a)) for path, a in factors.items() if path[-1] == "a"}
    lora, factors = at_one_rank(factors, alphas)

    tokenizer = model.tokenizer
    if tokenizer and (template := fields.get(TEMPLATE, str, "")):
        tokenizer = tokenizer.with_template(template)
    return Adapter(
        lora, completed(factors, lora, config, model.params), config.vocab_size, tokenizer
    )


def matrix_heights(config: ModelConfig) -> dict[str, int]:
    """The rows of each matrix that an adapter can target, by its name in a GGUF."""
    matrices = adaptable_matrices(config).items()
    return {gguf_name((*module, "weight"), config): shape[0] for module, shape in matrices}


def _separated(tensors: dict[str, StoredTensor], config: ModelConfig) -> dict[str, StoredTensor]:
    """The factors of a joined matrix become its parts': each has the whole A, and its rows of B."""
    heights = matrix_heights(config)
    for layer, (whole, parts) in product(range(config.layers), config.family.gguf.joined.items()):
        name = f"blk.{layer}.{whole}.weight"
        rows = {part: heights.get(f"blk.{layer}.{part}.weight", 0) for part in parts}
        b = tensors.get(f"{name}.lora_b")
        if name in heights or not b or b.shape[0] != sum(rows.values()):
            continue
        if a := tensors.pop(f"{name}.lora_a", None):
            data = tensors.pop(f"{name}.lora_b").data
            for part, height in rows.items():
                tensors[f"blk.{layer}.{part}.weight.lora_a"] = a
                own = StoredTensor(data[:height], b.kind, (height, *b.shape[1:]))
                tensors[f"blk.{layer}.{part}.weight.lora_b"] = own
                data = data[height:]
    return tensors

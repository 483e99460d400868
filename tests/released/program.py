"""A user's program, written against Scops 0.1.0. It must keep working, so it is never edited.

`python program.py PART` prints what that part found, as JSON. PART.json is what 0.1.0 printed.
It works in the current folder, which should be empty.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import re
import sys
from functools import cached_property, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tokenizers
import yaml
from flax.traverse_util import flatten_dict, unflatten_dict

import pallas_ops
import scops
from model import KVCache, LoraConfig, ModelConfig, RopeScaling, Transformer
from pallas_ops.dispatch import repeatable
from pallas_ops.quantized import is_packed, quantized_matmuls
from scops import config as settings
from scops import data, generation, training
from scops.cli import main
from scops.errors import UserError
from scops.formats import LoadedModel, load_model, load_tokenizer, resolve_dtype
from scops.formats.export import export_model
from scops.formats.quantize import MIXES, kind_in_mix, quantize_matrix, quantize_params
from scops.runtime import configure_jax
from scops.text import Tokenizer

PACKAGES = (
    "model pallas_ops pallas_ops.quantized scops scops.api scops.cli scops.config scops.data "
    "scops.formats scops.formats.export scops.formats.quantize scops.generation scops.text "
    "scops.training"
)
COMMANDS = ("train", "infer", "eval", "export", "profile", "trace", "plot")
TEXT = "the owl sees a mouse and flies over dark woods while small bats hunt at night. " * 4
CHAT = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "An owl."}]
CONFIG = ModelConfig(260, 32, 1, 2, 1, 16, 64, 256, "qwen3", False, 1e-6, 1e4, None)
EVERY_KEY = """
out: run
seed: 1
model: {source: base, quantize: null, kernels: xla, tokenizer: null}
lora: null
data: {train: text.txt, valid: [other.txt], seq_len: 16, valid_fraction: 0.1, fields: {}, cache: c}
train: {steps: 3, epochs: null, batch_size: 4, accumulation: 2, dtype: float32, remat: none,
  deterministic: true, log_every: 1, valid_every: 3, valid_batches: 1, sample_prompts: null,
  sample_tokens: 2}
optimizer: {name: adamw, lr: 0.01, warmup_steps: 1, schedule: linear, final_lr_fraction: 0.5,
  weight_decay: 0.1, clip_norm: 1.0, beta1: 0.9, beta2: 0.95, eps: 1.0e-6}
checkpoint: {every: 2, keep: 1}
mesh: {data: 1, fsdp: 1}
"""
NEW_MODEL = """model={architecture: qwen2, vocab_size: 270, width: 16, layers: 1, heads: 2,
  kv_heads: 1, head_dim: 8, ffn_width: 32, max_length: 64, tied_embeddings: true, norm_eps: 1.0e-5,
  rope_theta: 100.0, rope_scaling: {type: yarn, factor: 2.0, original_length: 32, beta_fast: 16.0,
  beta_slow: 2.0, attention_factor: 1.1, low_freq_factor: 1.0, high_freq_factor: 4.0}}"""


def signatures():
    """Each public name's parameters, with their kinds and plain defaults, and each flag."""
    found = {}
    for package in PACKAGES.split():
        module = importlib.import_module(package)
        for name in module.__all__:
            thing = getattr(module, name)
            found[f"{package}.{name}"] = parameters(thing)
            for member, value in vars(thing).items() if inspect.isclass(thing) else ():
                if member.startswith("_") or member in ("setup", "scope", "parent", "name"):
                    continue
                if isinstance(value, property | cached_property | classmethod) or callable(value):
                    found[f"{package}.{name}.{member}"] = parameters(getattr(thing, member))
    flags = {name: re.findall(r"(?m)^  (--[\w-]+)", command(name, "--help")) for name in COMMANDS}
    return {"names": found, "flags": flags}


def parameters(thing):
    if not callable(thing) or thing is UserError:
        return []

    def default(value):
        if value is inspect.Parameter.empty:
            return "required"
        return [value] if isinstance(value, str | int | float | None) else "optional"

    found = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, default(p.default)] for p in found if p.name != "parent"]


def library():
    configure_jax()
    loaded = base()
    return {
        "ops": ops(),
        "model": model(loaded),
        "text": text(loaded.tokenizer),
        "files": files(loaded),
        "generation": generating(loaded),
        "config": config(),
    }


def draw(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype(np.float32)


def summary(array):
    array = np.asarray(array, np.float64)
    return [list(array.shape), float(np.abs(array).mean()), float(array.ravel()[-1])]


def shapes(tree):
    return {"/".join(path): list(leaf.shape) for path, leaf in flatten_dict(tree).items()}


def base():
    """A model of seeded weights, over bytes. It is saved as `base`, beside some data."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate([*alphabet, "th"])}, [("t", "h")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer = Tokenizer(backend, None, None, 257, (), None).for_chat()
    tree = jax.eval_shape(Transformer(CONFIG).initial_variables, jax.random.key(0))["params"]
    params = {
        path: (leaf.ndim == 1) + 0.2 * draw(*leaf.shape, seed=seed)
        for seed, (path, leaf) in enumerate(sorted(flatten_dict(tree).items()))
    }
    loaded = LoadedModel(CONFIG, unflatten_dict(params), tokenizer, "nowhere", "none")
    export_model(loaded, "base", quantize="f32", adapter_only=False, force=False)
    Path("text.txt").write_text(TEXT)
    Path("other.txt").write_text(TEXT[::-1])
    Path("chats.jsonl").write_text(json.dumps({"messages": CHAT}) + "\n")
    Path("run.yaml").write_text(EVERY_KEY)
    return load_model("base", dtype=resolve_dtype("float32"), adapter=None, quantize=None)


def ops():
    matrix, x = draw(16, 64), draw(3, 64, seed=1)
    blocks = quantize_matrix(matrix, "Q8_0")
    packed = pallas_ops.QuantizedWeight.from_ggml(blocks, "Q8_0", (16, 64))
    q, k, v = draw(1, 4, 2, 8), draw(1, 4, 1, 8, seed=1), draw(1, 4, 1, 8, seed=2)

    @jax.jit
    def compute(packed, x, q, k, v):
        segments, targets = jnp.array([[0, 0, 1, 1]]), jnp.arange(3)
        cached = k.swapaxes(1, 2), v.swapaxes(1, 2), jnp.array([3])
        return [
            pallas_ops.flash_attention(q, k, v, causal=True, scale=0.5, segment_ids=segments),
            pallas_ops.cache_attention(q[:, 0], *cached, implementation="xla"),
            pallas_ops.rms_norm(x, x[0], eps=1e-5),
            *pallas_ops.rms_norm(x, x[0], residual=x),
            pallas_ops.linear_cross_entropy(x, packed, targets, targets > 0),
            pallas_ops.quantized_matmul(x, packed, implementation="auto"),
            *quantized_matmuls(x, [packed, packed]),
            packed.dequantize(jnp.float32),
            packed.take(targets, jnp.float32),
        ]

    with repeatable(True):
        results = compute(packed, x, q, k, v)
    return {
        "results": [summary(result) for result in results],
        "packed": [is_packed(packed), list(packed.shape), packed.kind, packed.nbytes],
        "round trip": packed.to_ggml().tobytes() == blocks.tobytes(),
        "kinds": dict.fromkeys(packed.KINDS, True),
        "mixes": {mix: kind_in_mix(mix, ("lm_head", "weight"), 256, CONFIG) for mix in MIXES},
        "MIXES": dict(MIXES),
    }


def model(loaded):
    lora, trees = LoraConfig(2, 4.0, ("q_proj", "down_proj")), {}
    for family in ("llama", "mistral", "qwen2", "qwen3"):
        shape = dataclasses.replace(CONFIG, architecture=family, tied_embeddings=family == "qwen2")
        module = Transformer(shape, jnp.float32, "xla", lora, "none")
        tree = jax.eval_shape(module.initial_variables, jax.random.key(0))
        trees[family] = [sorted(shapes(tree).items()), shape.qkv_bias, shape.qk_norm]

    scaled = dataclasses.replace(CONFIG, rope_scaling=RopeScaling("yarn", 2.0, 128))
    transformer = Transformer(scaled, dtype=jnp.float32, kernels="auto", remat="mlp")

    @jax.jit
    def compute(variables, tokens):
        apply = partial(transformer.apply, variables)
        positions, segments = jnp.array([[0, 1, 0, 1]]), jnp.array([[0, 0, 1, 1]])
        empty = KVCache.empty(scaled, 1, 128, jnp.float32)
        first, cache = apply(tokens, jnp.array([3]), empty, method="prefill")
        second, cache = apply(tokens[:, 3], cache, method="decode")
        return cache, [
            apply(tokens),
            apply(tokens, positions, segments, method="hidden"),
            apply(tokens, tokens + 1, tokens > 5, positions, segments, method="loss"),
            first,
            second,
        ]

    cache, results = compute(loaded.variables, np.array([[5, 6, 7, 8]]))
    layers, lengths = cache
    return {
        "trees": trees,
        "results": [summary(result) for result in results],
        "cache": [cache.capacity, lengths.tolist(), KVCache(layers, lengths).capacity],
        "cached": [summary(layers[0].keys[:, :, :4]), summary(cache.layers[0].values[:, :, :4])],
        "flops": [CONFIG.flops_per_token(16), CONFIG.flops_per_token(16, frozen=True)],
        "scale": lora.scale,
        "config": dataclasses.asdict(loaded.config),
    }


def text(tokenizer):
    tokenizer.save("tokenizer")
    fields = "bos_id eos_id pad_id stop_ids vocab_size adds_bos fingerprint"
    source = settings.DataConfig("text.txt", seq_len=16, valid_fraction=0.2, cache="c")
    dataset, valid = data.open_dataset(source, tokenizer, seed=0)
    chats = data.open_evaluation("chats.jsonl", tokenizer, seq_len=48)
    batch = next(chats.batches(1))
    return {
        "fields": {name: getattr(Tokenizer.load("tokenizer"), name) for name in fields.split()},
        "template": tokenizer.template == tokenizer.chat_template,
        "ids": tokenizer.encode("the owl", add_special_tokens=False),
        "text": load_tokenizer("base").decode([256, 68, 259]),
        "chat": tokenizer.render_chat(CHAT, add_generation_prompt=False),
        "chat ids": tokenizer.encode_chat(CHAT[:1], add_generation_prompt=True),
        "missing": tokenizer.missing_bos([1]),
        "trained": data.train_tokenizer(source, vocab_size=270).vocab_size,
        "dataset": [dataset.chat, dataset.rows, dataset.seq_len, valid.rows],
        "stats": dataclasses.asdict(dataset.stats),
        "batch": dataset.batch(1, 2, slice(1)).tokens.tolist(),
        "example": chats.example(),
        "packed": [[array.tolist() for array in data.Batch(*batch)], batch.count_tokens()],
        "types": [isinstance(chats, data.Dataset), isinstance(chats.stats, data.Stats)],
    }


def files(loaded):
    written = export_model(loaded, Path("base.gguf"), quantize="q8_0")
    read = load_model("base.gguf")
    quantized = quantize_params(loaded.params, loaded.config, "q8_0")
    return {
        "type": written,
        "shapes": shapes(read.params),
        "kinds": [tree["lm_head"]["weight"].kind for tree in (read.params, quantized)],
        "fields": [Path(read.source).name, read.lora, read.lora_params, list(read.variables)],
    }


def completion(result):
    fields = result if isinstance(result, dict) else dataclasses.asdict(result)
    timed = "first_token_seconds", "seconds", "tokens_per_second"
    return {key: "timed" if key in timed else value for key, value in fields.items()}


def generating(loaded):
    tokenizer, transformer = loaded.tokenizer, loaded.transformer(jnp.float32, "auto")
    engine = generation.Engine(transformer, loaded.variables, tokenizer.vocab_size)
    prompt, pieces = generation.Prompt.of(CHAT[:1], tokenizer), []
    ids, is_chat = prompt
    sampling = generation.Sampling(0.7, 1, 0.9, 0.1, 3)
    chunks = engine.stream([ids], generation.Sampling(), max_tokens=6, stop_ids=tokenizer.stop_ids)
    options = {"max_tokens": 6, "stops": ["?!"], "on_text": pieces.append}
    prompts = [generation.Prompt(ids, is_chat)]
    [reply] = generation.complete(engine, tokenizer, prompts, sampling, **options)
    batches = data.open_evaluation("text.txt", tokenizer, seq_len=128).batches(1)
    own = scops.Model(transformer, loaded.variables, tokenizer)
    model = scops.load("base", dtype="float32", adapter=None, quantize=None, kernels="auto")
    options = {"temperature": 0.5, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 2, "stop": "?!"}
    scores = [
        generation.evaluate(model.transformer, model.variables, batches),
        model.score(TEXT, seq_len=128),
        model.score_file("chats.jsonl", seq_len=128),
    ]
    try:
        model.generate("", max_tokens=1)
    except scops.UserError as error:
        refused = isinstance(error, UserError)
    return {
        "stream": [token for chunk in chunks for token in chunk[0]],
        "engine": [engine.room_after(ids, 1000), list(engine.ready), engine.model == transformer],
        "reply": [completion(reply), "".join(pieces), isinstance(reply, generation.Completion)],
        "generate": [own.generate("the", max_tokens=6), own.generate(CHAT[:1], max_tokens=6)],
        "complete": completion(model.complete(["the"], max_tokens=6, **options)[0]),
        "scores": [[*generation.Score(*score), score.perplexity] for score in scores],
        "refused": refused,
    }


def config():
    built = settings.Config(
        model=settings.ModelSection("base"),
        lora=LoraConfig(),
        data=settings.DataConfig("text.txt"),
        train=settings.TrainConfig(10),
        optimizer=settings.OptimizerConfig("muon"),
        checkpoint=settings.CheckpointConfig(5),
        mesh=settings.MeshConfig(),
    )
    new = scops.load_config("run.yaml", ["model=null", NEW_MODEL, "data.fields={text: body}"])
    configs = [dataclasses.replace(built, seed=2), settings.load_config("run.yaml"), new]
    return {
        "dumped": [yaml.safe_load(settings.dump_config(one)) for one in configs],
        "shape": dataclasses.asdict(new.model.new_model(vocab_size=1, max_length=1)),
        "recipes": dict.fromkeys(settings.recipe_names(), True),
    }


def command(*args):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            main([part for arg in args for part in ([arg] if " " not in arg else arg.split())])
        except SystemExit as end:
            assert not end.code, f"scops {args} ended with status {end.code}"
    return out.getvalue()


def keys(value):
    """The form of a result whose values depend on the machine or on chance."""
    if isinstance(value, dict):
        return {key: keys(inner) for key, inner in value.items()}
    return [keys(value[0])] if isinstance(value, list) and value else None


def metrics(run):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    timed = "tokens_per_second", "peak_memory_bytes"
    return [{k: "timed" if k in timed else v for k, v in line.items()} for line in lines]


def commands():
    scops.configure_jax()
    base()
    found, seen = {}, []
    run = scops.train(
        scops.load_config("run.yaml"),
        optimizer=lambda schedule: optax.sgd(schedule),
        loss=lambda transformer, variables, batch: transformer.apply(
            variables, *batch, method="loss"
        ),
        on_validation=lambda step, model: seen.append([step, model.tokenizer.vocab_size]),
    )
    found["train"] = [metrics(run), seen, callable(training.train), callable(training.dry_run)]
    lora = "run.yaml out=lora lora.rank=2 lora.alpha=4 lora.targets=[q_proj] train.accumulation=1"
    command("train --dry-run", lora)
    command("train", lora)
    found["lora"] = [metrics("lora")[0]["loss"], keys(metrics("lora")[-1])]

    common = "--dtype float32 --kernels xla --json"
    sampling = "--max-tokens 4 --temperature 0.5 --top-k 1 --top-p 0.9 --min-p 0.1 --seed 1"
    Path("prompts.txt").write_text("the\nowl\n")
    asked = "--prompt the", "--chat Who? --system Hoot", "--prompts prompts.txt --batch-size 1"
    outputs = [command("infer base", one, sampling, "--stop ?!", common) for one in asked]
    found["infer"] = [completion(json.loads(line)) for line in "".join(outputs).splitlines()]
    found["eval"] = json.loads(command("eval run text.txt --seq-len 128", common))
    adapted = "--adapter lora --quantize q8_0"
    found["export"] = keys(
        json.loads(command("export base out.gguf --adapter lora --adapter-only --force", common))
    )
    found["trace"] = json.loads(
        command(
            "trace base --prompt the --against run --against-kernels xla --against-dtype float32",
            "--top 2 --save states.npz",
            common,
        )
    )
    found["arrays"] = {name: list(array.shape) for name, array in np.load("states.npz").items()}
    options = "--out profiles --batch-size 1 --context 8 --temperature 0.5"
    found["profile"] = keys(json.loads(command("profile base", options, adapted, common)))
    found["plot"] = [
        command("plot run lora --out a.svg --by-tokens"),
        str(scops.plot([run], "b.png", by_tokens=False)),
    ]
    return found


if __name__ == "__main__":
    part = {"signatures": signatures, "library": library, "commands": commands}[sys.argv[1]]
    with contextlib.redirect_stdout(sys.stderr):
        result = part()
    print(json.dumps(result))

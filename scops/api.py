"""The Python interface. The commands are a thin layer over it."""

import logging
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import SkipValidation

from model import Transformer
from scops import export, generation
from scops.arguments import checked, compute_dtype, refuse_empty
from scops.bars import tracked
from scops.config import Config, TrainConfig, load_config
from scops.data import open_evaluation
from scops.errors import UserError, as_user_errors
from scops.formats import LoadedModel, load_model
from scops.formats.adapters import apply_adapter
from scops.generation import Completion, Engine, Sampling, Score
from scops.generation.adapters import Adapter
from scops.generation.batch import Stream, Task, completions_of, in_order
from scops.generation.continuations import Continuation, score_continuations
from scops.generation.evaluation import window_length, windows
from scops.generation.grading import Grades, grade
from scops.generation.options import Options, template_kwargs
from scops.generation.speculation.drafter import Draft, require_draft_tokens
from scops.generation.speculation.loading import load_draft
from scops.inspection.curves import plot
from scops.inspection.exports import export_model
from scops.text import Tokenizer
from scops.text.conversation import is_message
from scops.text.display import block_quote

if TYPE_CHECKING:
    from scops.training.job import OwnObjective
    from scops.training.objective import Loss
    from scops.training.observing import Snapshot
    from scops.training.optimizer import Optimizer

__all__ = ["Model", "export_model", "load", "load_config", "plot", "train"]

logger = logging.getLogger(__name__)

SAMPLE_TEMPERATURE = 0.7
IN_MEMORY = "(in memory)"  # the source of a model that no file gave

# A text, a list of messages, or a row such as {"messages": [...], "tools": [...]}.
type Source = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Model:
    """A Flax module, its variables and its tokenizer."""

    transformer: Transformer
    variables: Mapping[str, Any] = field(repr=False)
    tokenizer: Tokenizer = field(repr=False)
    # This model's base under other adapters, by the names that the option `adapter` takes.
    adapters: Mapping[str, "Model"] = field(default_factory=dict, repr=False, kw_only=True)
    loaded: LoadedModel | None = field(default=None, repr=False, kw_only=True)  # as it was read
    draft: Draft | None = field(default=None, repr=False, kw_only=True)

    def generate(self, prompt: Source, **options: Any) -> str:
        """Continue a text or answer a conversation. It takes the options of `complete`."""
        return self.complete([prompt], **options)[0].text

    def complete(self, prompts: Iterable[Source], **options: Any) -> list[Completion]:
        """Answer the prompts together. A prompt that is a row may set options of its own.

        Length: max_tokens, stop. Sampling: temperature, top_k, top_p, min_p, seed, logit_bias,
        repetition_penalty, presence_penalty, frequency_penalty. Form: json_schema, tool_choice,
        parallel_tool_calls. Also logprobs and adapter; and system, tools, thinking and
        chat_template_kwargs, for the conversations that lack their own.
        """
        shared, listed = Options.of(**options), _listed(prompts)
        tasks = [
            self.task(prompt, shared, index, prompt, f"prompts[{index}]" if listed[1:] else "")
            for index, prompt in enumerate(listed)
        ]
        return completions_of(in_order(self.engine, tasks))

    def stream(self, prompt: Source, **options: Any) -> Stream:
        """As `generate`, piece by piece. Once it has ended, the stream has its `completion`."""
        [prompt] = _listed([prompt])
        return Stream(self.engine, self.task(prompt, Options.of(**options), row=prompt))

    def task(
        self, prompt: object, options: Options, index: int = 0, row: object = None, place: str = ""
    ) -> Task:
        """The prompt at `index` of a batch, checked and ready for the engine."""
        try:
            own = options.for_prompt(index, row)
            tokenizer = self._tokenizer_of(own.adapter)
            request = own.request(prompt, tokenizer)
            request.row(self.engine, tokenizer)
        except UserError as error:
            raise UserError(f"{place}: {error}" if place else str(error)) from None
        return Task(request, tokenizer, place)

    @checked
    def score_continuations(
        self,
        prompt: SkipValidation[Source],
        continuations: Sequence[str],
        *,
        logprobs: int = 1,
        adapter: str | None = None,
        tools: Any = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Continuation]:
        """The log-probability of each text after the prompt, or as the start of its reply."""
        [prompt] = _listed([prompt])
        options = Options.of(
            logprobs=logprobs,
            adapter=adapter,
            tools=tools,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
        )
        tokenizer = self._tokenizer_of(adapter)
        return score_continuations(self.engine, tokenizer, prompt, continuations, options)

    @checked
    def score(self, text: str, *, seq_len: int | None = None) -> Score:
        """The mean loss of every token after the first."""
        ids = self.tokenizer.encode_prompt(text)
        batches = windows(ids, window_length(seq_len, self.transformer))
        return generation.evaluate(self.transformer, self.variables, batches)

    @checked
    def score_file(
        self,
        path: str | Path,
        *,
        seq_len: int | None = None,
        tools: Any = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Score:
        """The mean loss of a text, or of the replies in conversations."""
        kwargs = template_kwargs(thinking, chat_template_kwargs)
        seq_len = window_length(seq_len, self.transformer)
        data = open_evaluation(
            str(path), self.tokenizer, seq_len=seq_len, tools=tools, template_kwargs=kwargs
        )
        if (tools or kwargs) and not data.chat:
            raise UserError(f"tools and thinking need conversations, and {path} holds plain text")
        batches = tracked(data.batches(1), "Scoring", data.rows)
        return generation.evaluate(self.transformer, self.variables, batches)

    @checked
    def grade(
        self,
        path: str | Path,
        rewards: Sequence[str | Callable[..., Any]],
        *,
        weights: Sequence[float] | None = None,
        max_tokens: int = 512,
        temperature: float = 0.0,
        samples: int = 1,
        seed: int = 0,
        fields: Mapping[str, str] | None = None,
        tools: Any = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Grades:
        """Complete each prompt of a file `samples` times, and score that with GRPO's rewards."""
        return grade(
            self.engine,
            self.tokenizer,
            str(path),
            rewards,
            weights=weights,
            sampling=Sampling(temperature, seed=seed),
            samples=samples,
            max_tokens=max_tokens,
            fields=fields,
            tools=tools,
            template_kwargs=template_kwargs(thinking, chat_template_kwargs),
        )

    @checked
    def save(
        self,
        out: str | Path,
        *,
        quantize: str | None = None,
        adapter_only: bool = False,
        force: bool = False,
    ) -> Path:
        """Write `variables` as a GGUF if `out` ends in .gguf, or else as a Hugging Face folder."""
        refuse_empty(out=out, quantize=quantize)
        config, params = self.transformer.config, self.variables["params"]
        current = replace(
            self.loaded or LoadedModel(config, params, None, IN_MEMORY, IN_MEMORY),
            config=config,
            params=params,
            tokenizer=self.tokenizer,
            lora=self.transformer.lora,
            lora_params=self.variables.get("lora"),
        )
        export.export_model(current, out, quantize=quantize, adapter_only=adapter_only, force=force)
        return Path(out).expanduser()

    @cached_property
    def engine(self) -> Engine:
        adapters = {
            name: Adapter(model.transformer.lora, model.variables["lora"])
            for name, model in self.adapters.items()
            if model.transformer.lora
        }
        vocab_size = self.tokenizer.vocab_size
        return Engine(self.transformer, self.variables, vocab_size, adapters, self.draft)

    def _tokenizer_of(self, adapter: str | None) -> Tokenizer:
        if adapter is not None and adapter not in self.adapters:
            names = ", ".join(self.adapters) or "none"
            raise UserError(f"there is no adapter {adapter!r}; the model was loaded with {names}")
        return self.tokenizer if adapter is None else self.adapters[adapter].tokenizer


@checked
def load(
    source: str | Path,
    *,
    dtype: str = "auto",
    adapter: str | Path | None = None,
    quantize: str | None = None,
    kernels: str = "auto",
    adapters: Mapping[str, str | Path] | None = None,
    draft: str | Path | None = None,
    draft_tokens: int | None = None,
) -> Model:
    """Load a run, a Hugging Face folder, a GGUF file, or any of those from the Hub.

    `adapter` always applies. Without one, each prompt may choose one of `adapters` by name.
    `draft` is "ngram", "mtp" or a smaller model, to guess `draft_tokens` ahead.
    """
    refuse_empty(draft=draft)
    require_draft_tokens(draft, draft_tokens)
    refuse_empty(**{f"the adapter {name}": path for name, path in (adapters or {}).items()})
    loaded, transformer = load_weights(source, dtype, adapter, quantize, kernels)
    if adapters and loaded.lora:
        raise UserError("adapters go on a base model: load that, and name each one in `adapters`")
    others = {
        name: _as_model(apply_adapter(loaded, path), transformer)
        for name, path in (adapters or {}).items()
    }
    model = _as_model(loaded, transformer)
    drafting = load_draft(draft, draft_tokens, loaded, transformer)
    return replace(model, adapters=others, draft=drafting)


def _as_model(loaded: LoadedModel, like: Transformer) -> Model:
    transformer = loaded.transformer(like.dtype, like.kernels)
    return Model(transformer, loaded.variables, tokenizer_of(loaded), loaded=loaded)


def tokenizer_of(loaded: LoadedModel) -> Tokenizer:
    if loaded.tokenizer is None:
        raise UserError(
            f"{loaded.source} has no tokenizer, so it cannot read or write text; "
            "scops.formats.load_model loads its weights alone"
        )
    return loaded.tokenizer


def load_weights(
    source: str | Path, dtype: str, adapter: str | Path | None, quantize: str | None, kernels: str
) -> tuple[LoadedModel, Transformer]:
    """As `load`, for what needs no tokenizer."""
    refuse_empty(source=source, adapter=adapter, quantize=quantize)
    resolved = compute_dtype(dtype, kernels)
    loaded = load_model(source, dtype=resolved, adapter=adapter, quantize=quantize)
    return loaded, loaded.transformer(resolved, kernels)


@as_user_errors()
def train(
    config: Config,
    *,
    optimizer: "Optimizer | None" = None,
    loss: "Loss | None" = None,
    on_validation: Callable[[int, Model], object] | None = None,
    objective: "OwnObjective | None" = None,
    rewards: Sequence[Callable[..., Any]] = (),
    on_step: Callable[[int, dict[str, float]], object] | None = None,
) -> Path:
    """Train or resume a run, and return its folder.

    `optimizer` is an optax optimizer, or a function that makes one from the config's schedule.
    `loss(transformer, variables, batch)` gives the sum, not the mean, over the batch's targets.
    `on_validation(step, model)` must not keep the model: the next step overwrites its variables.
    `objective` is an `Objective` of your own, and `rewards` are GRPO's, after the config's.
    `on_step(step, metrics)` follows every step.
    """
    if not isinstance(config, Config):
        raise UserError(f"train takes a Config, such as load_config gives, not {config!r}")
    from scops import training  # It brings optax and orbax, which generation can do without.

    def observe(now: "Snapshot") -> None:
        model = Model(now.model, now.variables, now.tokenizer)
        _log_samples(model, config.train, as_chat=now.is_chat)
        if on_validation:
            on_validation(now.step, model)

    is_observed = on_validation or config.train.sample_prompts
    return training.train(
        config,
        optimizer=optimizer,
        loss=loss,
        on_validation=observe if is_observed else None,
        objective=objective,
        rewards=rewards,
        on_step=on_step,
    )


def _log_samples(model: Model, settings: TrainConfig, *, as_chat: bool) -> None:
    """The seed stays the same, so that only the model changes from one validation to the next."""
    given = settings.sample_prompts or []
    for one in [given] if isinstance(given, str) else given:
        prompt: Any = one
        if isinstance(one, str) and as_chat:
            prompt = [{"role": "user", "content": one}]
        text = one if isinstance(one, str) else _transcript(one)
        try:
            sample = model.generate(
                prompt, max_tokens=settings.sample_tokens, temperature=SAMPLE_TEMPERATURE
            )
        except UserError as error:  # No sample is worth the run.
            logger.warning("No sample for %r: %s", textwrap.shorten(text, 60), error)
        else:
            logger.info("%s", block_quote(f"{text}⟦{sample}⟧"))


def _transcript(conversation: Any) -> str:
    messages = conversation.get("messages") if isinstance(conversation, dict) else conversation
    if not (isinstance(messages, list) and all(isinstance(one, dict) for one in messages)):
        return f"{conversation}\n"
    return "".join(f"{': '.join(map(str, message.values()))}\n" for message in messages)


def _listed(prompts: object) -> list[Any]:
    """One prompt must not pass for a batch, nor a batch for one."""
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping):
        listed = list(prompts)
        if all(map(_is_prompt, listed)):
            return listed
    raise UserError(
        "generate takes a text, a list of messages or a row, and complete takes a list of those"
    )


def _is_prompt(prompt: object) -> bool:
    if isinstance(prompt, Mapping):
        return not is_message(prompt)
    is_chat = isinstance(prompt, Sequence) and all(isinstance(one, Mapping) for one in prompt)
    return is_chat or isinstance(prompt, str)

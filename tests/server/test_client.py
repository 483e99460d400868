"""Every feature through the official client, which checks each response against its schema."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.server.tuned import CALLS, QUESTION, TOOLS
from tests.tiny_models import TEXT

PROMPT = "The scops owl hunts at night"
STOP_ID = 511


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """A chat's response. The client's own helper joins a stream's chunks into one."""

    def ask(messages=QUESTION, model="agent", temperature=0, **options):
        options |= {"messages": messages, "model": model, "temperature": temperature}
        if request.param == "whole":
            return client.chat.completions.create(**options)
        state = ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(**options, stream=True, stream_options=usage):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


@pytest.fixture(scope="module")
def complete(client):
    def ask(prompt=PROMPT, model="base", temperature=0, **options):
        return client.completions.create(
            prompt=prompt, model=model, temperature=temperature, **options
        )

    return ask


@pytest.fixture(scope="module")
def tokenizer(models, transformers):
    return transformers.AutoTokenizer.from_pretrained(models / "base")


@pytest.fixture(scope="module")
def oracle(models, torch, transformers, peft):
    """The log-probabilities [tokens, vocabulary] that follow each of some ids, from peft."""
    base = transformers.AutoModelForCausalLM.from_pretrained(models / "base", dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, models / "agent", "agent")
    model.load_adapter(models / "noise", "noise")

    @torch.no_grad()
    def logprobs(ids, name="base"):
        adapter = "__base__" if name == "base" else name
        logits = model.eval()(torch.tensor([ids]), adapter_names=[adapter]).logits
        return logits[0].log_softmax(-1).numpy()

    return logprobs


def greedy(oracle, prompt, count, name="base", adjust=lambda logprobs, ids: logprobs):
    ids = []
    while len(ids) < count and STOP_ID not in ids:
        ids.append(int(adjust(oracle(prompt + ids, name)[-1], ids).argmax()))
    return [id for id in ids if id != STOP_ID]


def calls_of(message):
    functions = [call.function for call in message.tool_calls]
    return [{"name": one.name, "arguments": json.loads(one.arguments)} for one in functions]


def test_models(client, server):
    assert [model.id for model in client.models.list()] == ["base", "agent", "noise"]
    assert client.models.retrieve("noise").max_model_len == 1024  # as the cache allows
    assert server.ask("/health").status == 200


def test_adapters_in_one_batch_give_pefts_replies(complete, oracle, tokenizer):
    names = ["base", "agent", "noise"] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        answers = list(pool.map(lambda name: complete(model=name), names))
    expected = {n: tokenizer.decode(greedy(oracle, tokenizer.encode(PROMPT), 16, n)) for n in names}
    assert len(set(expected.values())) == 3
    assert [(a.model, a.choices[0].text) for a in answers] == [(n, expected[n]) for n in names]


def test_reasoning(chat, tokenizer):
    answer = chat()
    (choice,) = answer.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (choice.message.reasoning_content, choice.message.content) == (
        "Look up.",
        "It is 青 🦉.",
    )
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode("<think>\nLook up.\n</think>\n\nIt is 青 🦉.<|im_end|>")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(reply))
    assert usage.total_tokens == len(prompt) + len(reply)


@pytest.mark.parametrize(
    "options",
    [
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"reasoning_effort": "none"},
    ],
)
def test_thinking_off(chat, options):
    message = chat(**options).choices[0].message
    assert message.content == "Blue."
    assert not hasattr(message, "reasoning_content")


def test_a_last_message_from_the_assistant_is_continued(chat):
    begun = {"role": "assistant", "content": "<think>\nLook up.\n</think>\n\nIt is"}
    message = chat([*QUESTION, begun]).choices[0].message
    assert message.content == " 青 🦉."
    assert not hasattr(message, "reasoning_content")


def test_a_whole_tool_calling_exchange(chat):
    (choice,) = chat(tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Ask.")
    assert calls_of(choice.message) == CALLS
    assert not choice.message.content
    first, second = choice.message.tool_calls
    assert first.id != second.id
    results = [
        {"role": "tool", "tool_call_id": first.id, "content": "snow"},
        {"role": "tool", "tool_call_id": second.id, "content": [{"type": "text", "text": "sun"}]},
    ]
    (choice,) = chat([*QUESTION, choice.message, *results], tools=TOOLS).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "Snow and sun.")


def test_tool_choice(chat):
    (unread,) = chat(tools=TOOLS, tool_choice="none").choices
    assert (unread.finish_reason, unread.message.tool_calls) == ("stop", None)
    (single,) = chat(tools=TOOLS, parallel_tool_calls=False).choices
    assert calls_of(single.message) == CALLS[:1]

    untaught = {"model": "base", "tools": TOOLS, "reasoning_effort": "none", "max_tokens": 300}
    (named,) = chat(
        **untaught, tool_choice={"type": "function", "function": {"name": "time"}}
    ).choices
    (call,) = calls_of(named.message)
    assert call["name"] == "time" and call["arguments"]["city"] in ("Oslo", "Rome")
    (forced,) = chat(**untaught, tool_choice="required", parallel_tool_calls=False).choices
    assert forced.finish_reason == "tool_calls"


def test_a_schema_binds_the_answer_but_not_the_thinking(client):
    class Sky(pydantic.BaseModel):
        colour: Literal["blue", "grey"]
        is_clear: bool

    asked = {"model": "agent", "messages": QUESTION, "temperature": 0, "response_format": Sky}
    whole = client.chat.completions.parse(**asked).choices[0].message
    assert isinstance(whole.parsed, Sky) and whole.reasoning_content == "Look up."
    with client.chat.completions.stream(**asked) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == whole.parsed


def test_json_object(chat, tokenizer):
    closing = {str(tokenizer.convert_tokens_to_ids("}")): 100}
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing}
    (choice,) = chat(model="base", reasoning_effort="none", **options).choices
    assert json.loads(choice.message.content) == {}


def test_chat_logprobs(chat, oracle, tokenizer):
    (choice,) = chat(model="noise", logprobs=True, top_logprobs=3, max_completion_tokens=8).choices
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected = oracle(prompt + greedy(oracle, prompt, 7, "noise"), "noise")[-8:]
    entries = choice.logprobs.content
    assert choice.finish_reason == "length"
    np.testing.assert_allclose([entry.logprob for entry in entries], expected.max(-1), atol=1e-3)
    tops = [[other.logprob for other in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, -np.sort(-expected)[:, :3], atol=1e-3)


def test_the_bytes_of_logprobs_spell_the_reply(chat):
    entries = chat(logprobs=True).choices[0].logprobs.content
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode()
    assert spelled == "<think>\nLook up.\n</think>\n\nIt is 青 🦉."
    assert "bytes:\\xf0" in [entry.token for entry in entries]


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_even_if_it_is_cached(
    server, complete, oracle, tokenizer, max_tokens
):
    prompt = tokenizer.encode(TEXT)
    complete(prompt, max_tokens=1)
    # OpenAI's types leave out the null that it gives a first token, so this client is not strict.
    with openai.OpenAI(base_url=server.url, api_key=server.key) as client:
        options = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
        (choice,) = client.completions.create(model="base", prompt=TEXT, **options).choices
    ids = prompt + greedy(oracle, prompt, max_tokens)
    expected, found = oracle(ids)[:-1], choice.logprobs
    assert (choice.text, choice.finish_reason) == (tokenizer.decode(ids), "length")
    assert found.token_logprobs[0] is None and found.top_logprobs[0] is None
    chosen = expected[np.arange(len(expected)), ids[1:]]
    np.testing.assert_allclose(found.token_logprobs[1:], chosen, atol=1e-3)
    best = [max(top.values()) for top in found.top_logprobs[1:]]
    np.testing.assert_allclose(best, expected.max(-1), atol=1e-3)
    for token, offset in list(zip(found.tokens, found.text_offset, strict=True))[: len(prompt)]:
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_a_streamed_completion_joins_to_the_whole(server):
    body = {"prompt": [PROMPT, "A"], "n": 2, "seed": 1, "echo": True, "logprobs": 1}
    whole = json.loads(server.ask("/v1/completions", body).text)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    response = server.ask("/v1/completions", body | options)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = response.text.removesuffix("\n\n").split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert done == "data: [DONE]"
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(last["id"], None)}
    for index, choice in enumerate(whole["choices"]):
        own = [one for chunk in chunks for one in chunk["choices"] if one["index"] == index]
        assert "".join(one["text"] for one in own) == choice["text"]
        assert [one["finish_reason"] for one in own if one["finish_reason"]] == ["length"]
        for name in "tokens", "text_offset":
            assert [x for one in own for x in one["logprobs"][name]] == choice["logprobs"][name]


def test_token_ids_and_batches_of_prompts(complete, tokenizer):
    texts = [PROMPT, "Owls"]
    alone = [complete(text).choices[0].text for text in texts]
    ids = [tokenizer.encode(text) for text in texts]
    assert complete(ids[0]).choices[0].text == alone[0]
    for prompts in texts, ids:
        answer = complete(prompts, n=2)
        assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
        assert [choice.text for choice in answer.choices] == [alone[0]] * 2 + [alone[1]] * 2
        assert answer.usage.prompt_tokens == len(ids[0]) + len(ids[1])


def test_n_and_seed(chat):
    def sample(**options):
        options["logit_bias"] = {STOP_ID: -100}  # Replies that end early can be equal by chance.
        answer = chat(model="base", temperature=2, n=3, max_tokens=24, **options)
        return [choice.message.content for choice in answer.choices]

    assert sample(seed=7) == sample(seed=7)
    assert len({*sample(seed=7), *sample(seed=-(2**63)), *sample(), *sample()}) == 12


def test_sampling_defaults_come_from_the_models_files(client):
    def sample(**options):
        asked = {"model": "base", "prompt": PROMPT, "seed": 0, "max_tokens": 40}
        return client.completions.create(**asked, extra_body=options).choices[0].text

    assert sample() == sample(temperature=0.7, top_k=3) != sample(top_k=-1)
    assert sample() != sample(temperature=0) == sample(top_p=0) == sample(min_p=1)


def test_stops(chat):
    (choice,) = chat(stop=["never", "s 青"]).choices
    assert (choice.message.content, choice.finish_reason) == ("It i", "stop")
    assert chat(stop="🦉!").choices[0].message.content == "It is 青 🦉."


def test_penalties_and_logit_bias_follow_openais_formula(complete, oracle, tokenizer):
    prompt, bias = tokenizer.encode(PROMPT), {70: 9, 71: 8}

    def adjust(logprobs, ids):
        counts = np.bincount(np.array(ids, int), minlength=len(logprobs))
        logprobs[list(bias)] += list(bias.values())
        return logprobs - 0.8 * counts - 1.5 * (counts > 0)

    expected = greedy(oracle, prompt, 16, adjust=adjust)
    assert len({*expected}) > 2 and {*bias} <= {*expected}
    answer = complete(frequency_penalty=0.8, presence_penalty=1.5, logit_bias=bias)
    assert answer.choices[0].text == tokenizer.decode(expected)


def test_ignore_eos(complete):
    eager = {"logit_bias": {STOP_ID: 100}, "max_tokens": 3}
    assert complete(**eager).usage.completion_tokens == 1
    assert complete(**eager, extra_body={"ignore_eos": True}).usage.completion_tokens == 3


def test_cached_tokens_belong_to_one_adapter_and_are_counted(complete, server):
    names = "prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"

    def counts():
        tokens = [server.metric(f"scops_{name}", model="noise") for name in names]
        return np.array([*tokens, server.metric("scops_time_to_first_token_seconds_count")])

    before, prompt = counts(), list(range(100, 400))
    usages = [complete(prompt, name, max_tokens=2).usage for name in ("base", "noise", "noise")]
    cached = [usage.prompt_tokens_details.cached_tokens for usage in usages]
    assert cached[:2] == [0, 0] and 150 < cached[2] < 300
    assert list(counts() - before) == [600, cached[2], 4, 3]


def test_what_changes_nothing_is_let_by(chat):
    neutral = {"user": "me", "store": False, "modalities": ["text"], "stop": None, "tools": []}
    assert chat(**neutral).choices[0].message.content == "It is 青 🦉."


def test_prompts_are_not_logged(chat, server):
    chat([{"role": "user", "content": "my secret", "name": "my secret"}], max_tokens=1)
    assert "secret" not in server.log.read_text()

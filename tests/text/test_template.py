from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest

from scops.errors import UserError
from scops.text.template import render

DIALECT = """{{ bos_token }}
{% set seen = namespace(count=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set seen.count = seen.count + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content.split('</think>')[-1] | trim }}
        {{- eos_token }}{% endgeneration %}
    {% else %}
        {{- message | tojson }} {{ message | tojson(indent=2) }}
    {% endif %}
{% endfor %}
{% if tools is not none %}tools{% endif %}{{ seen.count }} {{ strftime_now('%%') }}
{% if add_generation_prompt %}go{% endif %}
"""


def test_transformers_renders_a_saved_template_as_we_do(byte_tokenizer, transformers, tmp_path):
    messages = [
        {"role": "system", "content": "skipped"},
        {"role": "user", "content": "<b>é</b> {{ 7 * 7 }} {% raw %} \u2028\r\n🌸"},
        {"role": "assistant", "content": "<think>hm</think> yes "},
    ]
    tokenizer = byte_tokenizer(DIALECT, adds_bos=True)
    tokenizer.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    text = tokenizer.render_chat(messages, add_generation_prompt=True)
    assert text == theirs.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert "{{ 7 * 7 }}" in text
    assert tokenizer.encode(text) == theirs.encode(text)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.sys }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other.jinja' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("\n{% if %}", "line 2"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "more than 2 seconds",
        ),
        ("{{ 'x' * 10**10 }}", "more memory"),
        ("{{ 'x'.center(10**10) }}", "more memory"),
        (
            "{% set n = namespace(s='x') %}"
            "{% for _ in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "more memory",
        ),
        ("{{ 'x' * 10**7 }}", "far more than the conversation"),
    ],
)
def test_a_bad_template_is_stopped_and_the_next_one_renders(template, message):
    with pytest.raises(UserError, match=message):
        render(template, {"messages": []})
    assert render("{{ word }}", {"word": "fine"}) == "fine"


def test_threads_get_their_own_replies():
    texts = [str(number) * 20_000 for number in range(50)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: render("{{ text }}", {"text": text}), texts)) == texts


def test_a_template_is_told_the_true_date():
    assert str(date.today()) <= render("{{ strftime_now('%Y-%m-%d') }}", {}) <= str(date.today())

"""Templates that run away, and messages that cannot fit."""

import pytest

from predictor.model_loader.loading import open_checkpoint
from predictor.text import template_limits
from predictor.text import tokenizer as tokenizer_module
from predictor.text.loading import load_tokenizer
from predictor.text.prompt import PromptTooLong
from tests.checkpoints.faults import refused
from tests.text.folders import tokenizer_in
from tests.text.test_tokenizer import chat, edit_settings

SHOWN = "{{ messages[0].content }}"
BIG = "{% set big = 'a' * 500000 %}{% set ns = namespace(v=big) %}"


def repeated(first, step, times=40):
    loop = "{% for i in range(TIMES) %}{% set ns.v = STEP %}{% endfor %}"
    return (
        "{% set ns = namespace(v=" + first + ") %}" + loop.replace("TIMES", str(times)).replace("STEP", step)
    )


@pytest.mark.parametrize(
    "template",
    [
        "{{ 9**(9**9) }}",
        "{% if 9**(9**9) %}{% endif %}",
        "{{ 'a' * 10**12 }}",
        "{{ 10**12 * [1] }}",
        "{{ '%999999999999d' % 1 }}",
        "{{ '%*d' | format(10**12, 1) }}",
        "{{ '{:999999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**12) }}",
        "{{ 'a'.ljust(10**12) }}",
        "{{ 'a' | center(10**12) }}",
        "{{ 1 | round(-10**12) }}",
        "{{ [1] | batch(10**12, 0) | list }}",
        "{{ [1] | tojson(indent=10**12) }}",
        BIG + "{{ big | replace('a', big) }}",
        BIG + "{{ big.replace('', big) }}",
        BIG + "{{ big.join(big) }}",
        BIG + "{{ range(100000) | join(big) }}",
        BIG + "{{ ([ns] * 50000) | join(attribute='v') }}",
        BIG + "{{ ('{0.v}' * 50000).format(ns) }}",
        BIG + "{{ ('\\n' * 500000) | indent(big, blank=true) }}",
        BIG + "{{ (big ~ big).rfind('ab' ~ big) }}",
        BIG + "{% for i in range(100000) %}{{ big }}{% endfor %}",
        BIG + "{% macro f(v) %}{{ f(v[1:]) }}{% endmacro %}{{ f(big ~ big) }}",
        *(repeated("'ab'", step) for step in ("ns.v + ns.v", "ns.v ~ ns.v", "[ns.v, ns.v]", "ns.v | tojson")),
        repeated("'ab'", "{'a': ns.v, 'b': ns.v}"),
        repeated("3", "ns.v * ns.v"),
        repeated("1", "(ns.v,)", 100000),
    ],
)
def test_a_template_that_would_exhaust_memory_is_refused_at_load(folder, template):
    edit_settings(folder, chat_template=template + SHOWN)
    with refused("over its limits: it (makes|takes)"):
        load_tokenizer(open_checkpoint(str(folder)))


@pytest.mark.parametrize(
    "template",
    [
        "{% for i in range(100000) %}{% for j in range(100000) %}{% endfor %}{% endfor %}",
        "{% for i in range(100000) %}{% for j in range(100000) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set a = f(n - 1) %}{% set b = f(n - 1) %}{% endif %}"
        "{% endmacro %}{{ f(60) }}",
        "{{ range(100000) | select('in', range(50000) | list) | list }}",
    ],
)
def test_a_template_that_would_hang_on_one_prompt_refuses_that_prompt(folder, monkeypatch, template):
    edit_settings(
        folder, chat_template="{% if messages[0].content == 'x' %}" + template + "{% endif %}" + SHOWN
    )
    tokenizer = load_tokenizer(open_checkpoint(str(folder)))
    with monkeypatch.context() as patch, refused("over its limits: it runs for more than"):
        patch.setattr(template_limits, "SECONDS", 0.02)
        tokenizer.encode_prompt("x")
    assert tokenizer.encode_prompt("y").token_ids == [*b"y"]


def test_a_long_template_is_refused(folder):
    edit_settings(folder, chat_template=SHOWN * 6000)
    with refused("has over 131072 characters"):
        tokenizer_in(folder)


def test_the_limits_grow_with_the_conversation(folder):
    gathering = "{% set ns = namespace(v='') %}{% for m in messages %}{% set ns.v = ns.v + m.content %}"
    edit_settings(folder, chat_template=gathering + "{% endfor %}{{ ns.v[-8:] }}")
    assert tokenizer_in(folder).encode_prompt(chat(*["abcdefgh" * 1000] * 301)).token_ids == [*b"abcdefgh"]


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that a backend is given."""
    lengths, tokenize = [], tokenizer_module._tokenize

    def counting(backend, text, add_special_tokens=False):
        lengths.append(len(text))
        return tokenize(backend, text, add_special_tokens)

    monkeypatch.setattr(tokenizer_module, "_tokenize", counting)
    return lengths


HUGE = "one <|end|> two " * 250_000
PROMPTS = {
    "bare": lambda text: text,
    "message": lambda text: text,
    "old turn": lambda text: chat(text, "a", "b"),
    "many turns": lambda text: chat(*["word"] * (len(text) // 200 * 2 + 1)),
    "many tools": lambda text: chat("q") + [{"role": "tool", "content": text[-20000:]}] * 3,
}


@pytest.mark.parametrize("kind", PROMPTS)
def test_a_huge_prompt_is_cut_or_refused_without_being_tokenized_whole(folder, tokenized, kind):
    tokenizer = tokenizer_in(folder, "none" if kind == "bare" else None)
    expected = tokenizer.encode_prompt(PROMPTS[kind](HUGE[-1600:]), 64)
    assert tokenizer.encode_prompt(PROMPTS[kind](HUGE), 64, context=512) == expected
    for src_length in (None, 10**9):
        with pytest.raises(PromptTooLong, match=r"over 512 tokens.*context length is 512"):
            tokenizer.encode_prompt(PROMPTS[kind](HUGE), src_length, context=512)
    assert max(tokenized) < 20_000
    assert sum(tokenized) < 300_000


def test_a_huge_system_message_is_refused(tokenizer, tokenized):
    with refused("system message take more tokens alone"):
        tokenizer.encode_prompt(chat("hi", system=HUGE), 64)
    assert max(tokenized) < 20_000


def test_a_long_text_of_few_tokens_still_fits(folder):
    edit_settings(folder, added_tokens_decoder={"260": {"content": "=" * 64}})
    encoded = tokenizer_in(folder).encode_prompt("=" * 64_000, 1018, context=1019)
    assert (len(encoded.token_ids), encoded.was_cut) == (1018, False)

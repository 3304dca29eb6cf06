"""From a body to tokens and settings, on models of other kinds, without a server."""

import json

import pytest
from tokenizers import Tokenizer, processors

from predictor import PredictorArgument
from predictor.arguments import with_model_defaults
from predictor.model_loader.opening import open_model
from predictor.server.errors import ApiError
from predictor.server.fields import Fields
from predictor.server.llama_api import Completion, tokenize
from predictor.server.messages import Ready
from predictor.server.openai_api import ChatCompletion, TextCompletion
from predictor.server.texts import Texts
from tests.tiny_model import write_tiny_model

START = 257
NAMING = "{% for m in messages %}<|start|>{{ m.role }} {{ m.name }}:{{ m.content }}<|end|>{% endfor %}"
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It has a start token, a token for thinking, and no template."""
    folder = write_tiny_model(tmp_path_factory.mktemp("base"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", None, [("<|start|>", START)])
    tokenizer.add_tokens(["<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    (folder.parent / "naming.jinja").write_text(NAMING)
    return folder


class Front:
    """The HTTP process's part."""

    def __init__(self, folder, own=None, **flags):
        self.arguments = with_model_defaults(PredictorArgument(model_name_or_path=folder, **flags), own or {})
        self.model = Ready("base", "", 512, 261, 1, False, {}, self.arguments)
        self.texts = Texts(self.model)

    def read(self, kind, **body):
        return kind(Fields(json.dumps(body).encode()), self.model, self.texts, None)

    def tokens(self, kind, **body):
        return self.read(kind, **body).prompts[0].token_ids

    def tokenize(self, **body):
        return tokenize(Fields(json.dumps(body).encode()), self.texts)


@pytest.fixture(scope="module")
def naming(base):
    return Front(base, chat_template=base.parent / "naming.jinja")


def test_messages_are_rendered_as_in_python(naming):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "user", "name": "Ann", "content": parts},
        {"role": "assistant", "content": None},
        {"role": "user", "content": "three"},
    ]
    tokens = naming.tokens(ChatCompletion, messages=messages)
    assert tokens == open_model(naming.arguments).tokenizer.encode_prompt(messages).token_ids
    assert b"Ann:one\ntwo" in bytes(token for token in tokens if token < 256)
    assert naming.tokenize(messages=messages) == {
        "tokens": tokens,
        "count": len(tokens),
        "max_model_len": 512,
    }


def test_special_tokens_are_added_as_asked(naming):
    assert naming.tokens(TextCompletion, prompt="a") == naming.tokenize(prompt="a")["tokens"] == [START, 97]
    assert naming.tokens(TextCompletion, prompt="a", add_special_tokens=False) == [97]
    assert naming.tokenize(prompt="a", add_special_tokens=False)["tokens"] == [97]
    assert naming.tokenize(content="a") == {"tokens": [97]}
    assert naming.tokenize(content="a", add_special_tokens=True) == {"tokens": [START, 97]}


def test_only_the_end_of_a_cut_prompt_is_tokenized(naming, monkeypatch):
    lengths, encode = [], naming.texts.encode
    monkeypatch.setattr(
        naming.texts, "encode", lambda *given: lengths.append(len(given[1][0])) or encode(*given)
    )
    assert naming.tokens(TextCompletion, prompt=["a" * (1 << 20) + "bc", 7], src_length=4) == [97, 98, 99, 7]
    assert max(lengths) < 4096
    with pytest.raises(ApiError, match="has over 512 tokens"):
        naming.read(TextCompletion, prompt="a" * (1 << 20), src_length=1 << 30)


def test_a_field_is_refused_where_it_would_matter(naming, server):
    body = {"add_special_tokens": True}
    with pytest.raises(ApiError, match=next(iter(body))):
        naming.read(ChatCompletion, messages=HELLO, **body)
    assert server.fetch("/v1/chat/completions", body | {"messages": HELLO, "max_tokens": 1}).status == 200


@pytest.mark.parametrize("body", [{"text": "a"}, {"content": "a", "prompt": "b"}], ids=str)
def test_tokenize_drops_no_input(naming, body):
    with pytest.raises(ApiError, match="give just one of"):
        naming.tokenize(**body)


def test_a_chat_needs_a_template_unless_the_user_chose_none(base):
    with pytest.raises(ApiError, match="--chat_template"):
        Front(base).read(ChatCompletion, messages=HELLO)
    assert Front(base, chat_template="none").tokens(ChatCompletion, messages=HELLO) == [START, *b"hi"]


def test_a_field_wins_then_a_flag_then_the_model_then_the_protocol(tmp_path):
    own = {"temperature": 0.3, "top_p": 0.7, "top_k": 5}
    base = write_tiny_model(tmp_path)
    (base / "generation_config.json").write_text(json.dumps(own | {"do_sample": False}))
    own["decode_strategy"] = "greedy_search"
    front = Front(base, own)
    for kind, min_p in (TextCompletion, 0), (Completion, 0.05):
        settings = front.read(kind, prompt="a").settings
        assert {name: getattr(settings, name) for name in own} == own
        assert settings.min_p == min_p
    for field in {"top_p": 0.5}, {"temperature": 1}, {"do_sample": True}:
        assert not front.read(TextCompletion, prompt="a", **field).settings.greedy
    settings = Front(base, own, top_k=9, temperature=2).read(Completion, prompt="a", temperature=3).settings
    assert (settings.temperature, settings.top_k, settings.top_p, settings.greedy) == (3, 9, 0.7, False)

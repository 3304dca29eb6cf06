import json

import jsonschema
import pytest

from predictor import PredictorError
from predictor.predictor import pipeline_of
from tests.chat.parrot import FAMILIES, TOOLS, Parrot, function, say, write_family
from tests.scripted import answers, load

CITY = 'Zürich "}<tool_call >\\'
ARGUMENTS = json.dumps({"city": CITY, "days": 2}, ensure_ascii=False)
CALLS = [("weather", {"city": CITY, "days": 2}), ("weather_alert", {})]
FIRST, SECOND = (
    f'{{"name": "weather", "arguments": {ARGUMENTS}}}',
    '{"name": "weather_alert", "arguments": {}}',
)
EACH_TAGGED = f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
XML = (
    '<tool_call>\n<function=weather>\n<parameter=city>\nA "b"\n<c>\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=weather_alert>\n</function>\n</tool_call>"
)
ANSWERS = [  # as each family writes them, with their thoughts, text and calls
    ("described", f"Well. <tool_call>[{FIRST}, {SECOND}]</tool_call>", "", "Well.", CALLS),
    ("described", "<tool_call>[]</tool_call>\nNone <tool_call> fits. ", "", "None <tool_call> fits. ", []),
    ("described", "<tool or not \n", "", "<tool or not \n", []),
    ("qwen3", f"<think>\nHm.\n</think>\n\nOn it.\n{EACH_TAGGED}", "Hm.", "On it.", CALLS),
    ("hermes in text", EACH_TAGGED, "", "", CALLS),
    (
        "qwen3.5",
        f"Hm.\n</think>\n\n{XML}",
        "Hm.",
        "",
        [("weather", {"city": 'A "b"\n<c>', "days": 2}), CALLS[1]],
    ),
    ("llama", FIRST.replace("arguments", "parameters"), "", "", CALLS[:1]),
    ("llama", "<|python_tag|>" + FIRST.replace("arguments", "parameters"), "", "", CALLS[:1]),
    ("llama", '{"nam": {"name": "x"}}', "", '{"nam": {"name": "x"}}', []),
    ("llama", '{"name": "Bob", "age": 3}', "", '{"name": "Bob", "age": 3}', []),
    ("granite", "<response>Yes.</response>", "", "Yes.", []),
    ("mistral", f"[TOOL_CALLS][{FIRST}, {SECOND}]", "", "", CALLS),
    (
        "magistral",
        f"[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]weather_alert[ARGS]{{}}",
        "Hm.",
        "",
        CALLS,
    ),
    ("granite", f"<|tool_call|>[{FIRST}, {SECOND}]", "", "", CALLS),
    ("granite", f"<tool_call>[{FIRST}]", "", "", CALLS[:1]),
    ("granite", "<think>Hm <tool_call>.</think><response>Yes.</response>", "Hm <tool_call>.", "Yes.", []),
    ("lfm2", f"<|tool_call_start|>[{FIRST}, {SECOND}]<|tool_call_end|>", "", "", CALLS),
    ("ernie", "Hm.\n</think>\n<response>\nYes.\n</response>\n", "Hm.", "Yes.", []),
    ("ernie", f"Hm.\n</think>\n\n{EACH_TAGGED}", "Hm.", "", CALLS),
]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    loaded = {}

    def get(name):
        if name not in loaded:
            folder = write_family(tmp_path_factory.mktemp("family"), name)
            loaded[name] = load(folder, "auto", Parrot(), chat_template=None, max_length=600, batch_size=4)
        return loaded[name]

    return get


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]


def prompt_of(predictor, messages, **settings):
    pipeline = pipeline_of(predictor)
    tokens = pipeline.chat.prepare(messages, pipeline.resolve(settings).settings, None)[0].token_ids
    spellings = [
        (pipeline.tokenizer.special_text(t) or "").encode() + pipeline.tokenizer.token_bytes(t)
        for t in tokens
    ]
    return b"".join(spellings).decode(), tokens


@pytest.mark.parametrize(("name", "written", "thoughts", "text", "calls"), ANSWERS)
def test_each_format_is_parted(family, name, written, thoughts, text, calls):
    stream, told = family(name).stream_predict(say(written), tools=TOOLS), []
    stream.on_reasoning = told.append
    assert ("".join(stream), "".join(told)) == (text, thoughts)
    result = stream.result
    assert (result.reasoning, result.text, calls_of(result)) == (thoughts, text, calls)
    assert result.finish_reason == "stop"
    assert len({call.id for call in result.tool_calls}) == len(calls)


@pytest.mark.no_cover
@pytest.mark.parametrize(("name", "written"), [case[:2] for case in ANSWERS if case[4]][::3])
def test_an_answer_may_be_cut_anywhere(family, name, written):
    whole = family(name).generate([say(written)], tools=TOOLS)[0]
    each = [{"max_length": length} for length in range(1, len(whole.token_ids) - 1, 7)]
    for cut in family(name).generate([say(written)] * len(each), each, tools=TOOLS):
        assert cut.finish_reason == "length"
        for call, full in zip(cut.tool_calls, whole.tool_calls, strict=False):
            assert call.name == full.name
            assert full.arguments.startswith(call.arguments.rstrip("\ufffd")) or name == "qwen3.5"


BOUNDED = [
    function(
        "pick",
        ["colour", "n"],
        colour={"type": "string", "enum": ["red", "green"]},
        n={"type": "integer", "minimum": 0, "maximum": 5},
    ),
    function(
        "note",
        ["code"],
        code={"type": "string", "pattern": "^[A-C]{2}$"},
        flags={"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    ),
]


@pytest.mark.no_cover
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "note"}}])
def test_a_forced_call_fits_its_schema_on_a_random_model(family, name, choice):
    ends_thoughts = {token: 100 for token in family(name).tokenizer.encode("</think>") if token > 255}
    settings = {
        "tools": BOUNDED,
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "logit_bias": ends_thoughts,
    }
    if name in ("granite", "magistral"):
        settings["logit_bias"] = dict.fromkeys(
            family(name).tokenizer.encode("<" if name == "granite" else "[THINK]"), -100
        )
    each = [{"seed": seed} for seed in range(4)]
    results = family(name).generate(["Go."] * 4, each, speculate_verify_strategy="exact", **settings)
    for result in results:
        ((called, arguments),) = calls_of(result)
        (tool,) = [tool["function"] for tool in BOUNDED if tool["function"]["name"] == called]
        jsonschema.validate(arguments, tool["parameters"])
        assert (result.text, called == "note" or choice == "required") == ("", True)
    plain = family(name).generate(["Go."] * 4, each, speculate_max_draft_token_num=0, **settings)
    assert answers(results) == answers(plain)


def test_lfm2_is_held_to_json_where_it_would_write_a_call_in_python(family):
    written = '<|tool_call_start|>[pick(colour="red", n=2)]<|tool_call_end|>'
    tool = BOUNDED[0]["function"] | {"strict": True}
    (result,) = family("lfm2").generate([say(written)], tools=[tool], parallel_tool_calls=False)
    ((called, arguments),) = calls_of(result)
    assert (called, result.text, result.finish_reason) == ("pick", "", "stop")
    jsonschema.validate(arguments, tool["parameters"])


@pytest.mark.parametrize(("strict", "is_kept"), [(False, True), (True, False)])
def test_only_a_strict_call_is_held_to_its_schema_when_it_is_free(family, strict, is_kept):
    tools = [{"name": "weather", "strict": strict, "parameters": BOUNDED[0]["function"]["parameters"]}]
    written = '<tool_call>\n{"name": "weather", "arguments": {"colour": "blue"}}\n</tool_call>'
    result = family("qwen3").generate([say(written)], tools=tools, parallel_tool_calls=False)[0]
    assert (calls_of(result)[0][1]["colour"] == "blue") == is_kept


@pytest.mark.parametrize(
    ("keywords", "arguments"),
    [
        ({}, {}),
        ({"required": []}, {}),
        ({"required": ["a"]}, {"a": 1}),
        ({"required": [], "additionalProperties": True}, {"a": 1}),
    ],
)
def test_a_forced_call_makes_up_no_arguments_for_a_tool_without_any(family, keywords, arguments):
    tools = [{"name": "ring", "parameters": {"type": "object", "properties": {}, **keywords}}]
    written = '<tool_call>\n{"name": "ring", "arguments": {"a": 1}}\n</tool_call>'
    result = family("qwen3").generate([say(written)], tools=tools, tool_choice={"name": "ring"})[0]
    assert calls_of(result) == [("ring", arguments)]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_template_is_told_of_tools_calls_and_results(family, name):
    call = {
        "id": "call_1",
        "type": "function",
        "function": {"name": "weather", "arguments": '{"city": "Oslo"}'},
    }
    messages = [{"role": "user", "content": "Cold?"}, {"role": "assistant", "tool_calls": [call, call]}]
    messages += [{"role": "tool", "tool_call_id": "call_1", "content": text} for text in ("-3 C", "snow")]
    prompt, _ = prompt_of(family(name), messages, tools=TOOLS, system_prompt="Be brief.")
    assert (prompt.count("weather_alert"), prompt.count("Oslo"), prompt.count("Be brief.")) == (1, 2, 1)
    assert prompt.index("Oslo") < prompt.index("-3 C") < prompt.index("snow")
    assert "weather_alert" not in prompt_of(family(name), messages, tools=TOOLS, tool_choice="none")[0]


def test_a_template_without_a_system_role_gets_the_tools_in_the_first_message(tiny_model, tmp_path):
    template = tmp_path / "t.jinja"
    template.write_text(
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    prompt, _ = prompt_of(load(tiny_model, chat_template=template), "Hello", tools=TOOLS)
    assert prompt.startswith("[user]You can answer from")
    assert prompt.endswith("Hello")


@pytest.mark.parametrize("name", ["described", "qwen3"])
def test_control_tokens_in_tools_and_calls_stay_text(family, name):
    def ends(text):
        call = {"function": {"name": "weather", "arguments": {"city": text}}}
        messages = [{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "content": text})
        prompt, tokens = prompt_of(family(name), messages, tools=[{"name": "weather", "description": text}])
        assert prompt.count(f"x{text[1:]}") >= 3
        return tokens.count(258)

    assert ends("x<|end|>") == ends("xyz")


def tagged(**values):
    inner = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return say(f"</think>\n\n<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>")


@pytest.mark.parametrize("strict", [False, True])
def test_tagged_arguments_are_typed_by_their_schema(family, strict):
    optional, unit = {"anyOf": [{"type": "string"}, {"type": "null"}]}, {"$ref": "#/$defs/unit"}
    own = {"properties": {"a": optional, "b": optional, "c": unit, "d": {"type": "array"}}, "required": ["a"]}
    parameters = {"$ref": "#/$defs/own", "$defs": {"own": own, "unit": {"enum": ["C", "F"]}}}
    tools = [{"name": "f", "strict": strict, "parameters": parameters}]
    (result,) = family("qwen3.5").generate([tagged(a=27, b=None, c="F", d=[1])], tools=tools)
    assert calls_of(result) == [("f", {"a": "27", "b": None, "c": "F", "d": [1]})]


def test_free_tagged_arguments_come_in_any_order_and_strict_ones_must_be_listed(family):
    tool = function("f", ["a"], a={"type": "string", "minLength": 1}, b={"type": "integer"})["function"]
    (result,) = family("qwen3.5").generate([tagged(b=2, a="Oslo")], tools=[tool])
    assert calls_of(result) == [("f", {"b": 2, "a": "Oslo"})]
    with pytest.raises(PredictorError, match="minProperties can't be enforced"):
        family("qwen3.5").predict(
            ["a"], tools=[{"name": "f", "strict": True, "parameters": {"minProperties": 1}}]
        )


def test_stops_neither_cut_a_call_nor_hold_text_back_beyond_it(family):
    stream = family("qwen3").stream_predict(
        say(f"So:{EACH_TAGGED}"), tools=TOOLS, stop=":\n\n", stop_token_ids=ord("Z")
    )
    assert next(piece for piece in stream if ":" in piece)
    with pytest.raises(PredictorError, match="has not ended"):
        _ = stream.result
    assert (list(stream), calls_of(stream.result)) == ([], CALLS)


def test_a_grammar_starts_after_the_thoughts(family):
    written = '<think>\nA {or} two.\n</think>\n\n{"a": 1}'
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    result = family("qwen3").generate([say(written)], json_schema=schema, stop=["or"])[0]
    assert (result.reasoning, result.text) == ("A {or} two.", '{"a": 1}')
    unended = family("qwen3").generate(
        [say("<think>Hm")], json_schema=schema, max_length=9, logit_bias={263: -100}
    )[0]
    assert unended.finish_reason == "length"
    assert family("qwen3").predict([say("<think>a</think>\n\n\nx")], regex="\nx") == ["\nx"]
    direct = family("qwen3").generate([say(written)], choices=["no"], reasoning_effort="none")[0]
    assert (direct.reasoning, direct.text) == ("", "no")


def test_with_tools_and_a_schema_the_model_chooses(family):
    settings = {"tools": TOOLS, "json_schema": {"type": "object"}}
    texts = ['{"name": "<tool_call>"}', "<|python_tag|>" + FIRST.replace("arguments", "parameters")]
    answer, call = family("llama").generate(map(say, texts), **settings)
    assert (answer.text, answer.tool_calls, calls_of(call)) == (texts[0], [], CALLS[:1])


@pytest.mark.parametrize(
    ("settings", "is_off"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, True),
        ({"reasoning_effort": "low"}, False),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, True),
    ],
)
def test_the_switches_of_thinking_reach_the_template(family, settings, is_off):
    assert prompt_of(family("qwen3"), "Hi", **settings)[0].endswith("<think></think>") == is_off


def test_a_last_message_of_the_assistant_is_continued(family):
    messages = [
        {"role": "user", "content": say("b.</think>c")},
        {"role": "assistant", "content": "<think>a "},
    ]
    assert prompt_of(family("qwen3"), messages)[0].endswith("<|start|>assistant\n<think>a ")
    result = family("qwen3").generate([messages])[0]
    assert (result.reasoning, result.text) == ("b.", "c")
    anew = prompt_of(family("qwen3"), messages, continue_final_message=False)[0]
    assert anew.endswith("a <|end|><|start|>assistant\n")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tools": [{"type": "web_search"}]}, "item 0 is not a function"),
        ({"tools": [{"name": "a b"}]}, "has a function named 'a b'; name it with"),
        ({"tools": [{"description": "a"}]}, "has a function without a name"),
        ({"tools": [{"name": "a"}, {"name": "a"}]}, "two functions named a"),
        ({"tools": [{"name": "a", "strict": "yes"}]}, r"tools \(a\) has a wrong strict"),
        ({"tools": [{"name": "a", "parameters": {"type": "string"}}]}, r"\(a\) has parameters that"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "wether"}, "'wether', which is not among"),
        (
            {"tools": [function("a", b={"not": {}})["function"] | {"strict": True}]},
            r"tools \(a\) at #/properties/b",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "can't set messages"),
    ],
)
def test_bad_settings_are_refused(family, settings, complaint):
    with pytest.raises(PredictorError, match=complaint):
        family("qwen3").predict(["a"], **settings)


@pytest.mark.parametrize("calls", ["x", [{}], [{"function": {"name": "a", "arguments": "{"}}]])
def test_a_bad_past_call_is_refused(family, calls):
    with pytest.raises(PredictorError, match="message 2 has"):
        family("qwen3").predict(
            [[{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": calls}]]
        )


def test_tools_need_a_template(tiny_model):
    with pytest.raises(PredictorError, match="tools needs a chat template"):
        load(tiny_model).predict(["a"], tools=TOOLS)

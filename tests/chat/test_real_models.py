import json
import os

import jsonschema
import pytest

from tests.chat.parrot import function
from tests.scripted import answers, load

pytestmark = pytest.mark.real_model
LARGE = pytest.mark.skipif(not os.environ.get("LARGE_MODELS"), reason="it downloads 3 GB; set LARGE_MODELS=1")
SHARED = {"chat_template": None, "num_threads": None, "max_length": 100, "temperature": 0}
TOOLS = [
    function("get_temperature", ["city"], city={"type": "string"}),
    function("add", ["a", "b"], a={"type": "number"}, b={"type": "number"}),
]
TOOLS[0]["function"]["description"] = "Gives the current temperature in a city."
TOOLS[1]["function"]["description"] = "Adds two numbers."


def test_a_record_is_extracted_in_few_steps_and_a_call_can_be_forced():
    properties = {"name": {"type": "string"}, "age": {"type": "integer"}, "home_city": {"type": "string"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    predictor = load("HuggingFaceTB/SmolLM2-135M-Instruct", "auto", speculate_draft_policy="fixed", **SHARED)
    prompt = ["Give the name, age and home city as JSON: Maria Lopez, 34, lives in Valencia."]
    (result,) = predictor.generate(prompt, json_schema=schema)
    jsonschema.validate(record := json.loads(result.text), schema)
    assert record["age"] == 34
    assert result.stats.steps <= len(result.token_ids) / 2
    assert answers([result]) == answers(
        predictor.generate(prompt, json_schema=schema, speculate_max_draft_token_num=0)
    )
    (forced,) = predictor.generate(["How warm is it in Oslo?"], tools=TOOLS, tool_choice="get_temperature")
    assert [list(json.loads(call.arguments)) for call in forced.tool_calls] == [["city"]]


@LARGE
@pytest.mark.parametrize(
    "model", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
)
def test_a_call_its_result_and_the_answer(model):
    predictor = load(model, "auto", **SHARED)
    messages = [{"role": "user", "content": "What is the temperature in Oslo right now?"}]
    (asked,) = predictor.generate([messages], tools=TOOLS)
    (call,) = asked.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_temperature", {"city": "Oslo"})
    messages += [asked.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
    (answer,) = predictor.generate([messages], tools=TOOLS)
    assert "17" in answer.text
    assert not answer.tool_calls

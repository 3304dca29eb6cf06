import json
import random
import re

import jsonschema
import numpy as np
import pydantic
import pytest

from predictor import Draft, GenerationSettings, PredictorError
from predictor.grammar.compiler import Compiler
from predictor.grammar.definition import answer_grammar
from predictor.grammar.drafts import fitted
from tests.scripted import load
from tests.text.folders import tokenizer_in

END = 256


@pytest.fixture(scope="module")
def constrain(tiny_model):
    compiler = Compiler(tokenizer_in(tiny_model), 260, ())
    return lambda **settings: compiler.constraint([answer_grammar(GenerationSettings(**settings))], [END])


def allows(constraint, text):
    tokens = [*text.encode(), END]
    place = constraint.place
    for token in tokens:
        if constraint.is_complete(place):
            return token == END
        if not (place := constraint.after(place, token)):
            return False
    return True


def random_schema(random, depth=0):
    kind = random.choice(["object", "array", "anyOf", "ref"] if depth < random.randint(1, 3) else ["leaf"])
    if kind == "object":
        properties = {f"k{n}é": random_schema(random, depth + 1) for n in range(random.randint(1, 3))}
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties)[: random.randint(0, 3)],
        }
    if kind == "array":
        return {"type": "array", "items": random_schema(random, depth + 1), "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": [random_schema(random, depth + 1) for _ in range(2)]}
    leaves = [{"type": "string", "maxLength": 3}, {"type": "integer", "minimum": -5, "maximum": 70}]
    leaves += [
        {"type": ["boolean", "null"]},
        {"enum": ["a b", 7, 'q"']},
        {"type": "string", "pattern": "^x[0-9]$"},
    ]
    return {"$ref": "#/$defs/day"} if kind == "ref" else random.choice(leaves)


@pytest.mark.parametrize("seed", range(25))
def test_walking_drafts_changes_no_mask_and_every_end_validates(constrain, seed):
    rng = random.Random(seed)
    schema = random_schema(rng) | {"$defs": {"day": {"type": "string", "format": "date"}}}
    walked, straight, text = constrain(json_schema=schema), constrain(json_schema=schema), []
    while True:
        guesses = [rng.choice(b'{}[]", :k0x1tf') for _ in range(12)]
        proposal = Draft(guesses, [rng.randint(-1, node - 1) for node in range(12)])
        draft = fitted(proposal, walked, 20, takes_trees=True, least_chance=0)
        masks = walked.masks(len(text), draft, 0)
        assert all(walked.allowed_count([draft.tokens[n] for n in path]) == len(path) for path in draft.paths)
        np.testing.assert_array_equal(masks[0], straight.masks(len(text), Draft(), 0)[0])
        token = int(
            rng.choice(np.flatnonzero(np.unpackbits(masks[0].view(np.uint8), count=260, bitorder="little")))
        )
        if token == END:
            break
        text.append(token)
        is_complete = walked.commit(token)
        assert is_complete == straight.commit(token)
        if is_complete:
            break
    jsonschema.validate(json.loads(bytes(text)), schema)


def test_forced_text_is_drafted_around_the_guesses(constrain):
    draft = fitted(Draft(b"ab1X"), constrain(regex="ab[0-9]cd[0-9]"), 10, takes_trees=True, least_chance=0)
    assert (bytes(draft.tokens), draft.is_chain) == (b"ab1cd", True)
    assert draft.sources == ("grammar", "grammar", "draft", "grammar", "grammar")
    assert len(fitted(Draft(), constrain(regex="abcdef"), 3, takes_trees=False, least_chance=0)) == 3


LISTED = {"type": "object", "properties": {"a": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "text", "is_allowed"),
    [
        (LISTED, '{"a": 1}', True),
        (LISTED, '{"a":  1}', False),
        (LISTED, '{"a": 1, "b": 2}', False),
        (LISTED | {"additionalProperties": True}, '{"a": 1, "b": 2}', True),
        (LISTED | {"required": ["b"]}, '{"b": 2}', True),
        ({"allOf": [LISTED, {"properties": {"b": {}}}]}, '{"a": 1, "b": 2}', True),
        (LISTED | {"x-guidance": {"whitespace_pattern": "[ \\n]{1,9}"}}, '{\n  "a": 1\n}', True),
        ({}, '[1, {"x": null}]', True),
    ],
)
def test_the_layout_and_the_keys_of_json(constrain, schema, text, is_allowed):
    assert allows(constrain(json_schema=schema), text) == is_allowed


def test_a_pydantic_class_is_its_schema(constrain):
    class Point(pydantic.BaseModel):
        x: int

    assert [allows(constrain(json_schema=Point), text) for text in ('{"x": 1}', "{}")] == [True, False]


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def wide(count):
    return {"type": "object", "properties": {f"k{n}": {"type": "string"} for n in range(count)}}


def test_the_widest_object_can_be_written(constrain):
    constraint = constrain(json_schema=wide(400))
    assert [constraint.commit(token) for token in b'{"k0": "", "k399": ""}'][-2:] == [False, True]


UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (
            {"json_schema": {"properties": {"a": {}, "b": {"items": UNIQUE}}}},
            "at #/properties/b/items .*uniqueItems",
        ),
        ({"json_schema": {"items": {"$ref": "#/$defs/u"}, "$defs": {"u": UNIQUE}}}, r"at #/\$defs/u "),
        ({"json_schema": {"properties": {"a": {"type": "strin"}}}}, "at #/properties/a .*strin"),
        ({"json_schema": {"$ref": "https://example.invalid/a"}}, "does not fetch"),
        ({"json_schema": {"pattern": "a" * 9000}}, "pattern of over 8192"),
        ({"json_schema": {"items": wide(401)}}, "at #/items has over 400 optional"),
        ({"json_schema": '{"a": '}, "not valid JSON"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": {"const": "\ud800"}}, "surrogate"),
        ({"json_schema": nested(70)}, "nested over 64"),
        ({"json_schema": {"title": "a" * 200000}}, "limit is 131072"),
        ({"json_schema": [1]}, "must be a JSON object"),
        ({"regex": "(?=a)"}, "regex .*look-around"),
        ({"regex": "a{0}"}, "allows no text"),
        ({"grammar": 'root ::= "a" lost'}, "not valid GBNF.*lost"),
        ({"grammar": "start: lost"}, r"at 1\(8\).*lost"),
        ({"grammar": 'start: a "x"\na[stop="b"]: /.*/'}, "stop="),
        ({"choices": [f"{n:>4000}" for n in range(80)]}, "choices makes a grammar of"),
    ],
)
def test_a_bad_grammar_is_refused_at_its_place(constrain, settings, complaint):
    with pytest.raises(PredictorError, match=complaint) as refusal:
        constrain(**settings)
    assert re.fullmatch(r"[^\n]{20,600}", str(refusal.value))


def test_the_longest_chain_of_references_does_not_overflow_the_stack(constrain):
    chain = {f"{n:x}": {"$ref": f"#/$defs/{n + 1:x}"} for n in range(4500)} | {f"{4500:x}": {"const": 1}}
    assert allows(constrain(json_schema={"$ref": "#/$defs/0", "$defs": chain}), "1")
    rules = "".join(f"A{n:x}:A{n + 1:x}\n".upper() for n in range(5900))
    assert allows(constrain(grammar=f'start: A0\n{rules}A{5900:X}: "a"'), "a")


def test_a_bad_grammar_of_the_predictor_fails_its_load(tiny_model):
    with pytest.raises(PredictorError, match="uniqueItems"):
        load(tiny_model, json_schema=UNIQUE)

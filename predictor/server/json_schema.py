"""The words of JSON Schema that requests and replies are described in."""

from predictor.options.kinds import Boolean, Choice, Integer, Keywords, Kind, Number, Several, Strings, Text
from predictor.options.structures import MOST_TOOLS, TOOL_MODES, BoundedText, JsonObject, ToolChoice, Tools
from predictor.server.encoding import Json

STRING: Json = {"type": "string"}
INTEGER: Json = {"type": "integer"}
NUMBER: Json = {"type": "number"}
BOOLEAN: Json = {"type": "boolean"}
NULL: Json = {"type": "null"}
OBJECT: Json = {"type": "object"}


def array(items: Json, **limits: int) -> Json:
    return {"type": "array", "items": items, **limits}


def record(required: Json, optional: Json | None = None) -> Json:
    """An object, which may have other keys too."""
    schema: Json = {"type": "object", "properties": required | (optional or {})}
    return schema | {"required": list(required)} if required else schema


def either(*schemas: Json) -> Json:
    return {"anyOf": [one for schema in schemas for one in schema.get("anyOf", [schema])]}


def exactly(*values: object) -> Json:
    schema: Json = {"enum": list(values)}
    return STRING | schema if all(isinstance(value, str) for value in values) else schema


def described(schema: Json, description: str) -> Json:
    return schema | {"description": description}


def named(name: str) -> Json:
    """One of the document's components."""
    return {"$ref": f"#/components/schemas/{name}"}


def schema_of(kind: Kind) -> Json:
    """The values that a kind takes from JSON, which has no need to spell a number or a switch as text."""
    match kind:
        case Boolean():
            return BOOLEAN
        case Integer(least, most, step=1):
            return INTEGER | {"minimum": least, "maximum": most}
        case Number(least, most):
            return NUMBER | {"minimum": least, "maximum": most}
        case Keywords() | JsonObject():
            return OBJECT
        case Text():
            return STRING
        case BoundedText(longest):  # the server drops an empty one
            return STRING | {"maxLength": longest}
        case Tools():
            function = record(
                {"name": STRING}, {"description": STRING, "parameters": OBJECT, "strict": BOOLEAN}
            )
            return array(record({"type": exactly("function"), "function": function}), maxItems=MOST_TOOLS)
        case ToolChoice():
            named_one = record({"type": exactly("function"), "function": record({"name": STRING})})
            return either(exactly(*TOOL_MODES), named_one)
        case Choice(names):
            return exactly(*names)
        case Several(item, most):
            return either(schema_of(item), array(schema_of(item), maxItems=most))
        case Strings(most, longest):  # the server drops the empty ones
            text = STRING | {"maxLength": longest}
            return either(text, array(text, maxItems=most))
    raise TypeError(f"{kind!r} has no JSON schema")

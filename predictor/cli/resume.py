"""The record of a run, from which `--resume` takes its settings, and against which it checks them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from predictor.arguments import PredictorArgument
from predictor.cli.flags import Given
from predictor.engine.identity import SETTING_NAMES
from predictor.errors import PredictorError
from predictor.files.writing import replace_file
from predictor.options.declaration import options_of
from predictor.options.kinds import ChoiceOrPlugin
from predictor.options.layering import CONSTRAINTS

FORMAT, VERSION = "predictor-resume", 2
START_OVER = "leave out --resume to start over"
_MOST_RECORD_BYTES = 16 << 20  # the most stop strings, all escaped, take 12 MiB
_OPTIONS = options_of(PredictorArgument)
# The identity holds what these led to, such as a digest, and not their values.
_SOURCES = ("model_name_or_path", "revision", "lora_path", "chat_template", "dtype", "reference")
_DIGESTS = {
    "model": "the model",
    "weights": "the model's weights",
    "vocabulary": "the model's vocabulary",
    "lora_path": "the adapter (lora_path)",
    "chat_template": "the chat_template",
    "reference": "the reference",
    "draft_model": "the draft model",
}


@dataclass(frozen=True)
class Record:
    identity: dict[str, Any]
    sources: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_run(cls, identity: Mapping[str, Any], arguments: PredictorArgument) -> Record:
        names = [name for name in _SOURCES if name != "reference" or name in identity]
        identity = {
            **identity,
            "output_details": arguments.output_details,
            "prompt_template": arguments.prompt_template,
        }
        return cls(identity, {name: getattr(arguments, name) for name in names})


def record_path(output_path: str) -> str:
    return f"{output_path}.resume"


def write_record(output_path: str, record: Record) -> None:
    content = {"format": FORMAT, "version": VERSION, "sources": record.sources, "identity": record.identity}
    replace_file(Path(record_path(output_path)), json.dumps(content, indent=1).encode(), like=output_path)


def resumed_arguments(output_path: str, given: Given) -> PredictorArgument:
    """What is not given comes from the record, so that no default can change a run that has begun."""
    record = _read_record(output_path)
    typed = given.config | given.flags
    recorded = {name: value for name, value in record.identity.items() if name not in _SOURCES}
    values = {name: value for name, value in given.values.items() if name in _OPTIONS}
    recorded |= record.sources
    if typed.get("model_name_or_path") not in (None, recorded.get("model_name_or_path")):
        recorded.pop("revision", None)  # it goes with the name that the run began with
    for name, value in recorded.items():
        if name not in _OPTIONS or value is None:
            continue
        if name in CONSTRAINTS and typed.keys() & CONSTRAINTS:  # a change is refused by name, later
            continue
        if name in typed and typed[name] == values.get(name):
            continue
        if _OPTIONS[name].effect != "answer" and name != "output_details":
            continue
        kind = _OPTIONS[name].kind
        if isinstance(kind, ChoiceOrPlugin) and value not in kind.names:
            if value == "BlockConfidence":  # which decode_strategy picks
                continue
            raise PredictorError(  # a file must not choose code to run
                f"cannot resume {output_path}: it began with the plug-in {value!r:.200}; give it as --{name}"
            )
        try:
            values[name] = _OPTIONS[name].checked(name, value)
        except PredictorError:
            raise _unusable(output_path, "is damaged") from None
    return PredictorArgument(**values)


def refuse_changed_run(output_path: str, identity: Mapping[str, object]) -> None:
    """Compares the entries of `identity`, which may be only some of those recorded."""
    recorded = _read_record(output_path).identity
    for name, value in _as_json(identity).items():
        is_ordered = name in ("json_schema", "tools")  # their keys are written in that order
        if (old := recorded.get(name, value)) == value and (
            not is_ordered or json.dumps(old) == json.dumps(value)
        ):
            continue
        change = f"{name} was {recorded[name]!r:.200} and is now {value!r:.200}"
        if name in _DIGESTS:
            change = f"{_DIGESTS[name]} changed since it began"
        raise PredictorError(f"cannot resume {output_path}: {change}; change it back, or {START_OVER}")


def _as_json(values: Mapping[str, object]) -> dict[str, Any]:
    return dict(json.loads(json.dumps(values)))


def _read_record(output_path: str) -> Record:
    """A setting that is newer than the record counts as having had its default."""
    try:
        with open(record_path(output_path), "rb") as file:
            content = json.loads(file.read(_MOST_RECORD_BYTES))
        if content["format"] != FORMAT:
            fault = "is not one that predictor wrote"
        elif content["version"] not in (1, VERSION):
            fault = "is from another version of predictor"
        else:
            content = _from_version_1(content) if content["version"] == 1 else content
            defaults = {
                name: _OPTIONS[name].default
                for name in (*SETTING_NAMES, "pre_tokenizer", "cachekv_int8_type", "prompt_template")
            }
            if "model" in content["identity"]:
                return Record(_as_json(defaults) | content["identity"], dict(content["sources"]))
            fault = "is damaged"
    except OSError as error:
        fault = f"cannot be read ({error.strerror})"
    except (ValueError, KeyError, TypeError, RecursionError):
        fault = "is damaged"
    raise _unusable(output_path, fault)


def _from_version_1(content: Mapping[str, Any]) -> dict[str, Any]:
    """It names no sources, and knows the weights by samples only."""
    identity = dict(content["identity"])
    strategy = identity.get("speculate_method"), identity.get("speculate_verify_strategy")
    if strategy == ("inference_with_reference", "topp_window"):  # its drafts were 1 long unless given
        length = identity.get("speculate_max_draft_token_num")
        identity["speculate_max_draft_token_num"] = 1 if length is None else length
    if strategy[1] in ("top1", "rejection") and (identity.get("top_k") == 1 or identity.get("top_p") == 0):
        identity["speculate_verify_strategy"] = "exact"  # that is greedy, where these keep the text
    return {"identity": identity, "sources": {}}


def _unusable(output_path: str, fault: str) -> PredictorError:
    return PredictorError(
        f"cannot resume {output_path}: its record {record_path(output_path)} {fault}; {START_OVER}"
    )

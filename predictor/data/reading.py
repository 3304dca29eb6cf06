"""Reads a data file of any kind."""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePath

from predictor.data.examples import SHAPE, Example, example_of, is_integer
from predictor.data.json_records import JsonRecords
from predictor.data.table_records import TableRecords
from predictor.data.template import PromptTemplate
from predictor.errors import PredictorError
from predictor.files.reading import STANDARD_INPUT, decode_text, read_bytes, read_standard_bytes
from predictor.files.spreadsheet_encoding import spreadsheet_encoding

MAX_DATA_MIB = 1024
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
BINARY_TABLE_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Of the first bytes, less the zeros of UTF-16 and UTF-32.
_GAP = b" \t\r\n\xef\xbb\xbf\xfe\xff"
_JSON_OPENING = re.compile(rb'\{\s*["}]|\[\s*([{\]]|$)')

logger = logging.getLogger("predictor")


def read_data_file(
    path: str, prompt_template: str | None = None, encoding: str | None = None
) -> list[Example]:
    """Every record of the file, or an error that names the first bad line. "-" is standard input."""
    template = None if prompt_template is None else PromptTemplate(prompt_template)
    if path == "-":
        path, content = STANDARD_INPUT, read_standard_bytes(MAX_DATA_MIB)
    else:
        content = read_bytes(path, "data file", MAX_DATA_MIB)
    reader: JsonRecords | TableRecords
    if _is_table(path, content):
        if PurePath(path).suffix.lower() in BINARY_TABLE_SUFFIXES:
            raise PredictorError(f"{path} is not CSV, TSV or JSON; save it as CSV UTF-8, named .csv")
        text = decode_text(content, path, encoding or spreadsheet_encoding(content, path))
        reader = TableRecords(text, template.fields if template else ())
    else:
        reader = JsonRecords(decode_text(content, path, encoding))
    del content
    try:
        examples = [example_of(reader.line, record, template) for record in reader]
    except PredictorError as error:
        raise PredictorError(f"{path}, line {reader.line}: {error}") from None
    if not examples:
        mend = "add a row under the header" if isinstance(reader, TableRecords) else f"on each line, {SHAPE}"
        raise PredictorError(f"{path} holds no prompts; {mend}")
    if any(example.is_request for example in examples):
        _check_batch(path, examples)
    _warn_of_odd_values(path, examples)
    return examples


def read_prompts(path: str, prompt_template: str | None = None, encoding: str | None = None) -> list[Example]:
    """For a command that has no use for a batch's requests."""
    examples = read_data_file(path, prompt_template, encoding)
    if examples[0].is_request:
        raise PredictorError(
            f"{path} is an OpenAI batch, which only `predictor --data_file` answers; give prompts"
        )
    return examples


def _is_table(path: str, content: bytearray) -> bool:
    suffix, opening = PurePath(path).suffix.lower(), bytes(content[:4096]).replace(b"\0", b"")
    if suffix in _JSON_SUFFIXES or _JSON_OPENING.match(opening.lstrip(_GAP)):
        return False
    return suffix in TABLE_SUFFIXES or opening.lstrip(_GAP)[:1] not in b"[{#/`"  # or it is bad JSON


def _warn_of_odd_values(path: str, examples: Sequence[Example]) -> None:
    for example in examples:
        if (seed := example.value("seed")) not in (None, "") and not is_integer(seed):
            logger.warning("%s, line %d: seed is not an integer, so it seeds nothing", path, example.line)
            break
    texts = (one for one in examples if isinstance(one.prompt, str) and not one.is_request)
    if empty := [one.line for one in texts if not str(one.prompt).strip()]:
        message = "%s: %d prompt(s) are empty, and are answered as such; the first is line %d"
        logger.warning(message, path, len(empty), empty[0])


def _check_batch(path: str, examples: Sequence[Example]) -> None:
    lines: dict[str, int] = {}
    for example in examples:
        where = f"{path}, line {example.line}"
        if not example.is_request:
            raise PredictorError(
                f"{where}: a prompt is among a batch's requests; put it in a file of its own"
            )
        if (first := lines.get(name := example.record["custom_id"])) is not None:
            raise PredictorError(f"{where}: custom_id {name!r:.80} is also on line {first}; make each unique")
        lines[name] = example.line

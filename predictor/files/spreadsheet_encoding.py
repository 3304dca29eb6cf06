"""The encoding of a table that a spreadsheet saved."""

import codecs
import json
import logging
import re

from predictor.errors import PredictorError

# What Excel writes for "CSV" on Windows, by language, and on the Mac.
CODE_PAGES = (
    "utf-8",
    "gb18030",
    "big5",
    "cp932",
    "cp949",
    "cp874",
    *(f"cp125{n}" for n in range(9)),
    "mac-roman",
)
# How much likelier a reading must be than the next, as a misread is worse than a refusal. A word or two can
# mislead by a factor of 2.5.
LEAD, LEAD_IN_A_SHORT_TEXT, SHORT_TEXT = 1.25, 3, 16  # the last is in bytes beyond ASCII
# A few Chinese characters are also Greek or Cyrillic letters in UTF-8.
_GBK_OR_UTF_8 = re.compile(rb"[\0-\x7f]*(?:[\xc6-\xd7][\xa1-\xbf][\0-\x7f]*){1,6}")
_SAMPLE_BYTES = 1 << 17

logger = logging.getLogger("predictor")


def spreadsheet_encoding(content: bytearray, path: str) -> str | None:
    """None for a UTF, even a damaged one."""
    if json.detect_encoding(bytes(content[:4])) != "utf-8" or content.isascii():
        return None
    lines = (found[0] for found in re.finditer(rb"(?m)^[\0-\t\v-\x7f]*[\x80-\xff].*\n?", content))
    sample = bytearray()
    while len(sample) < _SAMPLE_BYTES and (line := next(lines, None)):
        sample += line
    as_unicode = sample.decode(errors="replace")
    damaged = as_unicode.count("\ufffd") - sample.count("\ufffd".encode())
    if not damaged and not sample.startswith(codecs.BOM_UTF8) and _GBK_OR_UTF_8.fullmatch(sample):
        raise _unclear(path, ["utf-8", "gbk"])
    if 2 * damaged <= len(as_unicode) - len(as_unicode.encode("ascii", "ignore")) - damaged or not damaged:
        return None
    import chardet

    readings: dict[str, tuple[str, float]] = {}  # encodings that agree on this file are one
    for guess in chardet.detect_all(sample, ignore_threshold=True, include_encodings=CODE_PAGES):
        if name := guess["encoding"]:
            readings.setdefault(sample.decode(name, "replace"), (name, guess["confidence"]))
    (best, sureness), *others = [*readings.values(), ("cp1252", 0.0)]
    lead = LEAD if sum(byte > 127 for byte in sample) > SHORT_TEXT else LEAD_IN_A_SHORT_TEXT
    if sureness <= lead * max((other for _, other in others), default=0):
        raise _unclear(path, [best, *(name for name, _ in others[:1])])
    logger.warning("%s is not UTF-8, and is read as %s; --encoding overrides that", path, best)
    return best


def _unclear(path: str, likeliest: list[str]) -> PredictorError:
    return PredictorError(
        f"{path} has too little text to tell its encoding; give --encoding, perhaps "
        f"{' or '.join(dict.fromkeys(likeliest))}, or save it as CSV UTF-8"
    )

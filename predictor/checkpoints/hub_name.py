"""Tells a model's name on the hub from a path, and takes it apart."""

import os
import re
from typing import NamedTuple

from predictor.checkpoints.files import has_gguf_suffix
from predictor.errors import PredictorError

# As Ollama's names begin, or a link to a model's page or file.
_HOST = re.compile(
    r"\A(?:https://)?(?:hf|huggingface)\.co/([^/]+/[^/]+)(?:/(?:blob|resolve|tree)/main(?=/|\Z))?",
    re.IGNORECASE,
)
_TAGGED = re.compile(r"([^/:]+/[^/:]+):(.*)")


class HubName(NamedTuple):
    repository: str
    file: str | None = None  # of OWNER/REPOSITORY/FILE.gguf
    tag: str | None = None  # of OWNER/REPOSITORY:TAG

    @property
    def asks_for_gguf(self) -> bool:
        return self.file is not None or self.tag is not None


def parse_hub_name(name: str) -> HubName | None:
    """None for a path that exists. What can only be a path, and does not exist, is refused."""
    if not name.strip():
        raise PredictorError("model_name_or_path is empty; give a model's folder or hub name")
    path = os.path.expanduser(name)
    if os.path.exists(path) or (has_gguf_suffix(name) and os.path.lexists(path)):
        return None
    is_path, short = name.startswith((".", "/", "~")) or "\\" in name, _HOST.sub(r"\1", name)
    if not is_path and (tagged := _TAGGED.fullmatch(short)):
        return HubName(tagged[1], tag=tagged[2])
    steps = short.split("/")
    if has_gguf_suffix(name):
        if is_path or os.path.isdir(os.path.dirname(path)) or len(steps) < 3 or {"", ".", ".."} & set(steps):
            raise PredictorError(
                f"the file {name!r} does not exist; check the path, or name a file on the hub as "
                "owner/repository/file.gguf"
            )
        return HubName("/".join(steps[:2]), file="/".join(steps[2:]))
    if is_path or name.endswith("/") or len(steps) > 2:
        raise PredictorError(f"the model folder {name!r} does not exist; check the path")
    return HubName(short)

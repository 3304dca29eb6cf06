"""Gets the GGUF model that a hub name stands for, with all its parts, once its header has passed."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from predictor.checkpoints.gguf import tags
from predictor.checkpoints.gguf.file import GgufFile, part_names
from predictor.checkpoints.gguf.remote import NoRanges, open_remote
from predictor.checkpoints.hub_name import HubName
from predictor.checkpoints.snapshot import Snapshot
from predictor.errors import PredictorError


def fetch_gguf(snapshot: Snapshot, name: HubName, check: Callable[[GgufFile], object]) -> Path:
    """The path of its first part."""
    cached = set(snapshot.cached_files())
    file, listing = name.file or _cached_choice(snapshot, name.tag, cached), None
    if file is None or not cached.issuperset(part_names(file)):
        listing = snapshot.list_files(file or f"{name.tag or 'GGUF'} file")
        file = file or tags.choose(snapshot.name, tags.models_among(listing), name.tag)
        for part in part_names(file):
            if part not in listing:
                raise PredictorError(
                    f"{snapshot.label} has no file {part!r}; check the spelling against its list of files"
                )
        if not cached.issuperset(part_names(file)):
            with suppress(NoRanges):  # the checks run again on the whole, and its download explains any fault
                check(open_remote(snapshot, file))
    paths = [snapshot.require(part) for part in part_names(file)]
    if listing:
        snapshot.remember_files(listing)
    return paths[0]


def _cached_choice(snapshot: Snapshot, tag: str | None, cached: set[str]) -> str | None:
    """A file that is cached, at least in part, and that no other of the repository's would come before."""
    known = snapshot.known_files()
    models = tags.models_among(cached if known is None else known)
    found = tags.matches(models, tag)
    if len(found) > 1 and constants.HF_HUB_OFFLINE:
        return tags.choose(snapshot.name, models, tag)
    is_sure = len(found) == 1 and (known is not None or tags.is_named(found[0], tag))
    return found[0] if is_sure and found[0] in cached else None

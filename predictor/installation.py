"""The pip commands that mend this installation, for error messages.

None asks an index for this project, which is on none, and none assumes a working folder or an active
environment.
"""

import importlib.metadata
import json
import shlex
import sys
from typing import Any
from urllib.parse import unquote, urlsplit

_PROJECT = "predictor"


def _pip_install(*words: str) -> str:
    return shlex.join([sys.executable or "python", "-m", "pip", "install", *words])


def _installed() -> importlib.metadata.Distribution | None:
    """Not the egg-info that a build leaves in a clone, which has no record of a source."""
    found = importlib.metadata.distributions(name=_PROJECT)
    return max(found, key=lambda each: each.read_text("INSTALLER") is not None, default=None)


def _requirements(extra: str, declared: list[str]) -> list[str]:
    from packaging.requirements import Requirement

    found: list[str] = []
    for line in declared:
        requirement = Requirement(line)
        if not (requirement.marker and requirement.marker.evaluate({"extra": extra})):
            continue
        if requirement.name == _PROJECT:
            found += [each for name in sorted(requirement.extras) for each in _requirements(name, declared)]
        else:
            found.append(line.partition(";")[0].strip())
    return found


def extra_command(extra: str) -> str:
    """Names the extra's packages, which needs no source and compiles nothing again."""
    installed = _installed()
    if requirements := _requirements(extra, (installed and installed.requires) or []):
        return _pip_install(*requirements)
    return f"{_pip_install(f'.[{extra}]')} in the project's folder"


def _source() -> list[str]:
    """pip's words for what this was installed from, or none if that can't be compiled, as a wheel can't."""
    installed = _installed()
    record: dict[str, Any] = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    url = record.get("url", "")
    if repository := record.get("vcs_info"):
        return [f"{repository['vcs']}+{url}@{repository['commit_id']}"]
    if not url or urlsplit(url).path.endswith(".whl"):
        return []
    place = unquote(urlsplit(url).path) if url.startswith("file:") else url
    return ["-e", place] if record.get("dir_info", {}).get("editable") else [place]


def rebuild_command(*variables: str) -> str:
    """Without isolation, so that the build sees this Paddle, or the cache, which keeps a failed build."""
    source = _source()
    flags = ["--force-reinstall", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    build = " ".join(["PREDICTOR_REQUIRE_OPS=1", *variables, _pip_install(*flags, *(source or ["."]))])
    where = "" if source else " in a clone of the project, or its unpacked sdist"
    return f"{_pip_install('setuptools>=70.1')} && {build}{where}"

"""Prints the project's requirements with those of some extras, one a line."""

import argparse
import re
from pathlib import Path

import tomllib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*")
parser.add_argument("--lowest", action="store_true", help="pin each to the release series of its lower bound")
parser.add_argument("--alone", action="store_true", help="leave out what the project needs with no extra")
arguments = parser.parse_args()

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def requirements_of(extras):
    """Never the project's own name, for which pip would ask an index."""
    for line in (line for extra in extras for line in project["optional-dependencies"][extra]):
        if own := re.match(r"predictor\[(.*)\](.*)", line):
            yield from (each + own[2] for each in requirements_of(own[1].split(",")))
        else:
            yield line


for requirement in [
    *([] if arguments.alone else project["dependencies"]),
    *requirements_of(arguments.extras),
]:
    print(re.sub(r">=([^,;]+)[^;]*", r"==\1.*", requirement) if arguments.lowest else requirement)

"""Prints the project's requirements with those of some extras, one a line."""

import argparse
import re
from pathlib import Path

import tomllib

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("extras", nargs="*")
parser.add_argument("--lowest", action="store_true", help="pin each to the release series of its lower bound")
arguments = parser.parse_args()

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [line for extra in arguments.extras for line in project["optional-dependencies"][extra]]
for requirement in project["dependencies"] + extras:
    print(re.sub(r">=([^,;]+)[^;]*", r"==\1.*", requirement) if arguments.lowest else requirement)

"""Writes the setting that a benchmark recommends, as a file for `--config`."""

import os
import sys

import yaml

from predictor.arguments import PredictorArgument
from predictor.cli.output_file import OutputFile
from predictor.errors import PredictorError
from predictor.files.writing import Paths, refuse_shared_files
from predictor.options.declaration import given_names, options_of


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# Only in double quotes does the config reader leave a stop string's backslashes alone.
_Dumper.add_representer(str, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, '"'))


def config_output(path: str, others: Paths) -> OutputFile:
    """`others` are all files that the run reads or writes."""
    refuse_shared_files({"best_config": path}, others)
    if path == "-" or os.path.isdir(path) or not os.path.basename(path):
        raise PredictorError(f"--best_config {path} is not a file; name one, such as best.yaml")
    return OutputFile(path, {}, resume=False)


def config_text(arguments: PredictorArgument) -> str:
    """The options that were given, one a line."""
    names = [name for name in options_of(PredictorArgument) if name in given_names(arguments)]
    return "".join(f"{name}: {_one_line(getattr(arguments, name))}\n" for name in names)


def _one_line(value: object) -> str:
    listed = yaml.dump(
        [value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=sys.maxsize
    )
    return listed.strip()[1:-1]

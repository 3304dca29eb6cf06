import importlib.metadata
import json
import shlex
import subprocess
import sys

import pytest

from predictor.installation import extra_command, rebuild_command

PIP_INSTALL = [sys.executable, "-m", "pip", "install"]
METADATA = """\
Name: predictor
Requires-Dist: numpy
Requires-Dist: fastapi<1,>=0.168; extra == "server"
Requires-Dist: ray[data,serve]>=2; extra == "ray"
Requires-Dist: predictor[server]; extra == "ray"
Requires-Dist: pytest; extra == "test"
"""


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    """Leaves one installation to be found, with this direct_url.json, behind a clone's egg-info."""

    def install(record):
        for name, files in {
            "predictor.egg-info": {},
            "predictor-1.dist-info": {
                "INSTALLER": "pip",
                "direct_url.json": json.dumps(record),
                "METADATA": METADATA,
            },
        }.items():
            (tmp_path / name).mkdir()
            for file, text in files.items():
                (tmp_path / name / file).write_text(text, encoding="utf-8")
        found = [importlib.metadata.Distribution.at(path) for path in sorted(tmp_path.iterdir())[::-1]]
        monkeypatch.setattr(importlib.metadata, "distributions", lambda name: found)

    return install


def test_an_extra_is_installed_by_its_packages_and_never_by_our_name(installed_from):
    installed_from({})
    assert shlex.split(extra_command("ray")) == [*PIP_INSTALL, "ray[data,serve]>=2", "fastapi<1,>=0.168"]


def test_a_clone_that_was_never_installed_is_named_by_its_path(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [])
    assert extra_command("plot").endswith("pip install '.[plot]' in the project's folder")
    assert " . in a clone" in rebuild_command()


@pytest.mark.parametrize(
    ("record", "ending"),
    [
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "-e '/my clone'"),
        ({"url": "file:///clone", "dir_info": {}}, "/clone"),
        ({"url": "file:///a/predictor-1.tar.gz", "archive_info": {}}, "/a/predictor-1.tar.gz"),
        ({"url": "file:///clone", "vcs_info": {"vcs": "git", "commit_id": "ab12"}}, "git+file:///clone@ab12"),
        (
            {"url": "file:///p.whl", "archive_info": {}},
            ". in a clone of the project, or its unpacked sdist",
        ),
    ],
)
def test_a_rebuild_names_the_source_of_the_installation(installed_from, record, ending):
    installed_from(record)
    assert rebuild_command().endswith(f"--no-build-isolation --no-cache-dir {ending}")


def test_a_plain_run_loads_none_of_the_packages_that_it_does_not_use(tiny_model):
    script = "import sys; from predictor.cli.main import main; print(main(sys.argv[1:]), *sys.modules)"
    flags = ["--model_name_or_path", tiny_model, "--prompt", "abc", "--max_length", "1"]
    run = subprocess.run([sys.executable, "-c", script, *flags], input="", capture_output=True, text=True)
    code, *loaded = run.stdout.splitlines()[-1].split()
    assert (code, "paddle" in loaded) == ("0", True)
    with_cpu = {"chardet", "gguf", "huggingface_hub", "llguidance", "prompt_toolkit", "sentencepiece"}
    assert set(loaded) & {*with_cpu, "fastapi", "matplotlib", "ray", "torch", "transformers"} == set()

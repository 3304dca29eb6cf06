import copy
import functools
import importlib
import shutil
import sys

import pytest

from predictor import models
from predictor.model_loader import decoder
from predictor.model_loader.families import all_families
from tests.models.adapters import BASES, save_adapter
from tests.models.saved import save_with_transformers
from tests.models.test_families import MODELS


@pytest.fixture(scope="package")
def bases(tmp_path_factory):
    return {
        kind: save_with_transformers(tmp_path_factory.mktemp(kind), kind, **settings)
        for kind, settings in BASES.items()
    }


@pytest.fixture(scope="package")
def base(bases):
    return bases["llama"]


@pytest.fixture(scope="package")
def adapter(base, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapter"), base)


@pytest.fixture(scope="package")
def variant(tmp_path_factory):
    """The folder of one of MODELS, with changes."""

    @functools.cache
    def save(name, **changes):
        kind, settings = MODELS[name]
        return save_with_transformers(
            tmp_path_factory.mktemp("base"), kind, **copy.deepcopy(settings) | changes
        )

    return save


@pytest.fixture
def own_copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "copy")


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(decoder, "load_weights", None)


@pytest.fixture
def add_family(tmp_path, monkeypatch):
    """Puts a file beside those of predictor/models, for one test."""
    folder, names = tmp_path / "families", []
    folder.mkdir()
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(folder)])

    def add(name, source):
        (folder / f"{name}.py").write_text(source, encoding="utf-8")
        names.append(f"{models.__name__}.{name}")
        importlib.invalidate_caches()
        all_families.cache_clear()

    yield add
    all_families.cache_clear()
    for name in names:
        sys.modules.pop(name, None)

import shutil

import pytest

from predictor.models import decoder
from tests.models.adapters import BASES, save_adapter
from tests.models.saved import save_with_transformers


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


@pytest.fixture
def own_copy(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "copy")


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(decoder, "load_weights", None)

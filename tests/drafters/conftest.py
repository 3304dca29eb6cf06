import pytest

from tests.drafters.published import Heads


@pytest.fixture(scope="session")
def heads(tmp_path_factory):
    return Heads(tmp_path_factory.mktemp("published"))

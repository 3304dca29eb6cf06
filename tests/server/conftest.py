import pytest

from benchmarks.server.leaks import WatchedServer
from benchmarks.server.process import ServerProcess
from tests.scripted import load
from tests.tiny_model import write_tiny_model

CONTEXT = 4096
SMALL = ("--num_threads", 1, "--block_size", 16)
FIXED = ("--speculate_draft_policy", "fixed")
KEYS = ("first-key", "second-key")


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="package")
def server(model):
    """Its drafts are sized by rule rather than by timing, so that tests can count on them."""
    with WatchedServer(model, *SMALL, *FIXED) as process:
        yield process.ready()


@pytest.fixture(scope="package")
def tenants(model):
    """Two keys, of which it sends the first, and little patience."""
    keys = [word for key in KEYS for word in ("--api_key", key)]
    with ServerProcess(model, *SMALL, *FIXED, *keys, "--client_timeout", 2, key=KEYS[0]) as process:
        yield process.ready()


@pytest.fixture(scope="package")
def solo(model):
    """The Python API's plain answer at OpenAI's defaults. A string gets no chat template."""
    defaults = {"temperature": 1, "top_p": 1, "min_length": 0}
    raw, chat = load(model, **defaults), load(model, chat_template=None, **defaults)
    return lambda prompt, **settings: (raw if isinstance(prompt, str) else chat).generate(
        [prompt], **settings
    )[0]

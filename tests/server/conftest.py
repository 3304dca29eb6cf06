import pytest

from benchmarks.server.process import ServerProcess
from tests.scripted import load
from tests.tiny_model import write_tiny_model

CONTEXT = 4096
SMALL = ("--num_threads", 1, "--block_size", 16)


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="package")
def server(model):
    """Its drafts are sized by rule rather than by timing, so that tests can count on them."""
    with ServerProcess(model, *SMALL, "--speculate_draft_policy", "fixed") as process:
        yield process.ready()


@pytest.fixture(scope="package")
def solo(model):
    """The Python API's plain answer at OpenAI's defaults. A string gets no chat template."""
    defaults = {"temperature": 1, "top_p": 1, "min_length": 0}
    raw, chat = load(model, **defaults), load(model, chat_template=None, **defaults)
    return lambda prompt, **settings: (raw if isinstance(prompt, str) else chat).generate(
        [prompt], **settings
    )[0]

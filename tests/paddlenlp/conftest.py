"""These tests need the real paddlenlp, which holds numpy at 1.26 and so has an environment of its own."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from predictor.checkpoints.paddlenlp_package import import_paddlenlp, is_installed


class ZooHandler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requests.append((self.command, self.path))
        return self.send_error(self.server.fault) if self.server.fault else super().send_head()

    def log_message(self, *args):
        pass


@pytest.fixture(scope="package", autouse=True)
def zoo_server(tmp_path_factory):
    """Stands in for PaddleNLP's download host, whose address and cache it reads when it is imported."""
    if not is_installed():
        if os.environ.get("PREDICTOR_REQUIRE_PADDLENLP") == "1":
            pytest.fail("PREDICTOR_REQUIRE_PADDLENLP is set, but paddlenlp is not installed")
        pytest.skip('needs paddlenlp: pip install ".[paddlenlp]" in an environment of its own')
    root = tmp_path_factory.mktemp("zoo")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(ZooHandler, directory=root))
    server.root, server.requests, server.fault = root, [], None
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPNLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("PPNLP_HOME", str(tmp_path_factory.mktemp("home")))
        assert os.environ["PPNLP_ENDPOINT"] == import_paddlenlp("utils.download.bos_download").ENDPOINT
        yield server
    server.shutdown()
    server.server_close()

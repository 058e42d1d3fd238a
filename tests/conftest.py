"""The tests never leave this machine: the Hub is a server on loopback, and caches are temporary."""

import atexit
import gc
import os
import shutil
import tempfile

import pytest

from tests.support.hub import Hub
from tests.support.mirror import Mirror

# huggingface_hub reads these when it is first imported.
HUB, HOME = Hub(), tempfile.mkdtemp(prefix="gpt2-port-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "GPT2_PORT"))]:
    del os.environ[name]
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": HOME,
    "XDG_CACHE_HOME": HOME,
    "GPT2_PORT_BASE_URL": f"{HUB.url}/no-mirror",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1",
    "OMP_NUM_THREADS": "1",  # the tests run side by side, on tiny models
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all of torch and transformers


@pytest.fixture(scope="session", autouse=True)
def _hub_has_a_gpt2_tokenizer():
    from tests.support.models import gpt2_sized_tokenizer

    HUB.put("openai-community/gpt2", gpt2_sized_tokenizer())


@pytest.fixture
def hub(monkeypatch):
    """Logged in, with none of the user's repositories there yet, and no pauses between retries."""
    HUB.reset()
    monkeypatch.setenv("HF_TOKEN", HUB.token)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    yield HUB
    HUB.reset()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def mirror(monkeypatch):
    """Serves the case openai-tf in place of OpenAI's release."""
    from tests.support.cases import CASES

    server = Mirror(CASES["openai-tf"].folder)
    monkeypatch.setenv("GPT2_PORT_BASE_URL", server.url)
    monkeypatch.setattr("hf_gpt2_port.sources.transfer.PAUSES", (0, 0, 0, 0))
    yield server
    server.close()


@pytest.fixture(autouse=True)
def _outside_this_project(tmp_path_factory, monkeypatch):
    """A refusal looks for the user's script in the current folder, and must not find our code."""
    empty = tmp_path_factory.getbasetemp() / "current"
    empty.mkdir(exist_ok=True)
    monkeypatch.chdir(empty)


@pytest.fixture(autouse=True)
def _warm_children(request, monkeypatch):
    if not request.node.get_closest_marker("cold"):
        from tests.support.warm_children import WarmChild

        monkeypatch.setattr("hf_gpt2_port.live.guard.child._start", WarmChild)

import pytest

from tests.support.scripts import trained_model


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The model with four heads, saved as model.pth in the current folder."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return trained_model()

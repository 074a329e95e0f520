import pytest


@pytest.fixture(autouse=True)
def docker_config(tmp_path, monkeypatch):
    """The path of Docker's config file, so that no test reads the developer's."""
    (tmp_path / "docker").mkdir()
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    return tmp_path / "docker/config.json"

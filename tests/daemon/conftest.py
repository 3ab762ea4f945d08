import pytest

from tests.support.sabotage import Saboteur


@pytest.fixture
def saboteur(tmp_path):
    return Saboteur(tmp_path / "sabotage")


@pytest.fixture
def sabotaged(start_daemon, saboteur):
    return start_daemon(env=saboteur.env)


@pytest.fixture
def plain(start_daemon):
    """A daemon that builds nothing, for tests that are not about building."""
    return start_daemon({"providers": "cpu"})

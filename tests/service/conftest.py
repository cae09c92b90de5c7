import uuid

import pytest

from tests.servers import serving
from tests.service.networks import NETWORK


@pytest.fixture(scope="session")
def server():
    with serving() as running:
        yield running
        assert "traceback" not in running.log().lower()


@pytest.fixture
def model(server):
    """The path of a newly stored NETWORK."""
    path = f"models/{uuid.uuid4().hex}"
    server.put(path, 201, **NETWORK)
    return path

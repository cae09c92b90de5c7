import uuid

import pytest

from tests.gpu.cards import backend  # noqa: F401
from tests.servers import FolderStores, serving
from tests.service.networks import NETWORK


@pytest.fixture(scope="session")
def server(backend):  # noqa: F811
    with serving(**backend) as running:
        yield running
        assert "traceback" not in running.log().lower()


@pytest.fixture
def stores(tmp_path):
    return FolderStores(tmp_path)


@pytest.fixture
def model(server):
    """The path of a newly stored NETWORK."""
    path = f"models/{uuid.uuid4().hex}"
    server.put(path, 201, **NETWORK)
    return path

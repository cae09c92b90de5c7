import os

import pytest

from tests.cluster import services
from tests.servers import serving_together
from tests.service.conftest import model  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def _has_servers():
    if missing := [name for name, path in services.PROGRAMS.items() if not path]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}")


@pytest.fixture(scope="session")
def postgres():
    with services.Postgres() as running:
        yield running


@pytest.fixture(scope="session")
def seaweed():
    with services.Filer() as filer, services.Seaweed(filer) as running:
        yield running


@pytest.fixture
def stores(postgres, seaweed):
    return services.ClusterStores.new(postgres, seaweed)


@pytest.fixture(scope="session")
def shared_stores(postgres, seaweed):
    return services.ClusterStores.new(postgres, seaweed)


@pytest.fixture(scope="session")
def pair(shared_stores):
    """Two replicas, which start together on an empty database."""
    with serving_together([], [], **shared_stores.environment) as replicas:
        yield replicas
        for log in (one.log() for one in replicas):
            assert "traceback" not in log.lower()
            assert "s3cret" not in log


@pytest.fixture(scope="session")
def server(pair):
    return pair[0]

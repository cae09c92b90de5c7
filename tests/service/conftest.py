import pytest

from tests.servers import serving


@pytest.fixture(scope="session")
def server():
    with serving() as running:
        yield running
        assert "Traceback" not in running.log()

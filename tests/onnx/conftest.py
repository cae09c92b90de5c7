import os

import pytest

from tests.servers import serving

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture(scope="session")
def server():
    with serving() as running:
        yield running
        assert "traceback" not in running.log().lower()

"""The tests of storage and training, again on PostgreSQL and S3."""

# ruff: noqa: F401, F403
import pytest

from tests.service.test_durability import (
    test_a_damaged_file_is_caught,
    test_concurrent_steps_lose_no_update_and_predictions_match_their_versions,
    test_every_acknowledged_version_survives_kill_9,
    test_memory_and_files_level_off_as_versions_are_replaced,
)
from tests.service.test_models import *
from tests.service.test_tables import *
from tests.service.test_training import *

del test_a_million_rows_train_in_under_2_gib  # noqa: F821  It starts an embedded server.


def test_optimizers_follow_pytorch(stores):
    optimizers = pytest.importorskip("tests.service.test_optimizers")
    optimizers.test_optimizers_follow_pytorch(stores, "never", {})

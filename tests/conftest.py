import gc
import random
import sys
import zlib

import pytest

# Tracing makes millions of objects, and at the default threshold a tenth of the time is collection.
gc.set_threshold(100_000)


def pytest_itemcollected(item):
    if (quick := item.get_closest_marker("quick")) and item.callspec.id not in quick.args:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test draws the same numbers in every run, and others than its neighbours."""
    seed = zlib.crc32(request.node.name.encode())
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)

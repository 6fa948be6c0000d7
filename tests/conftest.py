import gc
import random
import sys
import zlib

import pytest

# Tracing makes millions of objects, and at the default threshold a tenth of the time is collection.
gc.set_threshold(100_000)

SHARES = 8  # of the slow tests


def pytest_addoption(parser):
    summary = f"also run one of {SHARES} shares of the slow tests; any whole number picks one"
    parser.addoption("--slow-share", type=int, metavar="N", help=summary)


def pytest_itemcollected(item):
    if (quick := item.get_closest_marker("quick")) and item.callspec.id not in quick.args:
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if (share := config.getoption("slow_share")) is not None:
        slow = [item for item in items if item.get_closest_marker("slow")]
        for item in slow[share % SHARES :: SHARES]:
            item.add_marker(pytest.mark.in_share)


def pytest_collection_finish():
    gc.freeze()  # the libraries' own objects are never garbage


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test draws the same numbers in every run, and others than its neighbours."""
    seed = zlib.crc32(request.node.name.encode())
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)

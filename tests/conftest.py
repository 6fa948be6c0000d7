import random
import sys
import zlib

import pytest


@pytest.fixture(autouse=True)
def seeded(request):
    """Each test draws the same numbers in every run, and others than its neighbours."""
    seed = zlib.crc32(request.node.name.encode())
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)

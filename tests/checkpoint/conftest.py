import shutil
from functools import cache

import pytest

from tests.checkpoint.stock import write_stock


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    """Gives the folder of a tiny model that transformers wrote. Tests must not change it."""
    return cache(lambda name: write_stock(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def stock_copy(stock, tmp_path):
    return lambda name: shutil.copytree(stock(name), tmp_path / name)

import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="package")
def _pools():
    pools = []
    yield pools
    for pool in pools:
        pool.close()


@pytest.fixture
def on_ranks(_pools, tmp_path_factory):
    """on_ranks(n, function, *args) calls function(group, *args) on each of n <= 4 processes."""
    if not _pools or not _pools[-1].processes:
        _pools.append(Pool(4, tmp_path_factory.mktemp("pool")))
    return _pools[-1].run

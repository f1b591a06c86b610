from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import ThreadpoolController

from towercore._process import limit_blas, release_blas


@pytest.fixture
def blas_threads():
    blas = ThreadpoolController().select(user_api="blas")
    if not blas.lib_controllers:
        pytest.skip("NumPy's BLAS cannot be limited here")
    with blas.limit(limits=2):
        yield lambda: {library.get_num_threads() for library in blas.lib_controllers}


def test_the_last_user_restores_the_limit(blas_threads):
    limit_blas(1)
    limit_blas(2)
    release_blas(1)
    release_blas(1)
    while_held = blas_threads()
    release_blas(2)
    assert (while_held, blas_threads()) == ({1}, {2})


def test_users_on_several_threads(blas_threads):
    def use(holder):
        limit_blas(holder)
        seen = blas_threads()
        release_blas(holder)
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(use, range(500), timeout=30)) == {1}
    assert blas_threads() == {2}

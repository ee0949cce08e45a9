"""A test that asks for `gpu` or `stand_in` runs in a process of its own, beside the driver. See inside.py."""

import sys

import pytest
import stand_ins
import torch
from forks import Forks


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """The variables with which a process finds the stand-ins in place of NVIDIA's libraries."""
    if not stand_ins.build(folder := tmp_path_factory.mktemp("libraries")):
        pytest.skip(stand_ins.NO_HEADERS)
    # The second stands for the kernel's side of GPUDirect Storage.
    return {"LD_LIBRARY_PATH": str(folder), "CUFILE_USE_PCIP2PDMA": "true", "STAND_IN": "1"}


def forks(tmp_path_factory, **variables):
    process = Forks(sys.executable, "cuda/inside.py", tmp_path_factory.mktemp("home"), **variables)
    yield process
    process.close()


@pytest.fixture(scope="session")
def stand_in(libraries, tmp_path_factory):
    yield from forks(tmp_path_factory, **libraries)


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    if not torch.cuda.is_available():
        pytest.skip("it needs an NVIDIA GPU")
    yield from forks(tmp_path_factory)


@pytest.fixture(params=["stand_in", "real"])
def gpu(request):
    return request.getfixturevalue(request.param)


def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    for driver in arguments.keys() & {"gpu", "stand_in", "real"}:
        skipped = arguments.pop(driver).run(pyfuncitem.path.stem, pyfuncitem.originalname, driver, arguments)
        return pytest.skip(skipped) if skipped else True

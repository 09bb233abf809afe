import pytest

import simulator.driver
from jobs import timer_warnings
from simulator.virtual_time import CudaWorld, HostWorld


@pytest.fixture(scope="session")
def driver_library(tmp_path_factory):
    return simulator.driver.build(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def cpu(monkeypatch):
    return HostWorld().install(monkeypatch)


@pytest.fixture
def cuda(monkeypatch, driver_library):
    return CudaWorld(driver_library).install(monkeypatch)


@pytest.fixture(params=["cpu", "cuda"])
def either_clock(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _no_unexpected_warning(recwarn):
    """The timer reports its failures only by warning. A test that expects one catches it itself."""
    yield
    assert timer_warnings(recwarn) == []


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

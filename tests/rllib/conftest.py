import pytest


@pytest.fixture(params=["new", "old"])
def stack(request):
    return request.param

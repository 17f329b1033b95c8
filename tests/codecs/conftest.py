import pytest

from tests.support import need


@pytest.fixture(autouse=True)
def video_extra():
    need("av")
    need("simplejpeg")


@pytest.fixture(params=["delta", "jpeg", "h264"])
def codec(request):
    return request.param


@pytest.fixture(params=["jpeg", "h264"])
def lossy(request):
    return request.param

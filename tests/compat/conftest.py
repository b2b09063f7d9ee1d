import pytest

from support import shared


@pytest.fixture(scope="session")
def reference():
    """The folder of TencentPretrain's configs, models and datasets, with the outputs it gave."""
    return shared("fixtures/tencentpretrain")

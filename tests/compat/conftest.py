import pytest

from support import shared


@pytest.fixture(scope="session")
def theirs():
    """TencentPretrain's configs, models and datasets, with its own outputs."""
    return shared("fixtures/tencentpretrain")

import pytest

import kvferry
from kvferry.testing import Mock

pytest.register_assert_rewrite("handoffs", "stack_host")


@pytest.fixture
def start():
    """Starts engines, and shuts them down after the test."""
    engines = []

    def start(cache=None, config=None, **options):
        engines.append(kvferry.Engine(config, **options))
        if cache is not None:
            engines[-1].register(cache)
        return engines[-1]

    yield start
    for engine in engines:
        engine.shutdown()


@pytest.fixture
def mock():
    """The transport of every engine and stack that the test makes."""
    with Mock() as mock:
        yield mock


@pytest.fixture
def host():
    """Starts hosts of a stack, and shuts them down after the test."""
    from stack_host import Host

    hosts = []

    def host(*arguments, **options):
        hosts.append(Host(*arguments, **options))
        return hosts[-1]

    yield host
    for each in hosts:
        each.shutdown()

import pytest

import kvferry

pytest.register_assert_rewrite("handoffs")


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

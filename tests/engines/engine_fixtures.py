import functools

import pytest


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Takes a family and a convention, and writes each such checkpoint once."""

    @functools.cache
    def written(*names, **changes):
        import engine_models

        return engine_models.write(tmp_path_factory.mktemp("checkpoint"), *names, **changes)

    return written

from tests.support.engines import engine_for  # noqa: F401

from tests.flows.conftest import save  # noqa: F401

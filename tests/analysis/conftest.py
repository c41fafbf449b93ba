from tests.report.conftest import snapshot  # noqa: F401

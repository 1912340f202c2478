import pytest

from fanfold.testing.executor_conformance import ExecutorConformance


class TestLocal(ExecutorConformance):
    @pytest.fixture
    def options(self, repo):
        return {}

    @pytest.fixture
    def play(self, scripted):
        return scripted

import os
import subprocess
import sys
import textwrap

import pytest

import memres


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="also run the tests that need a GPU, PyTorch and CuPy")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "gpu" in item.keywords and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def simulation(monkeypatch):
    monkeypatch.delenv("MEMRES_STACK", raising=False)
    with memres.Simulation(capacity=256 << 20) as simulation:
        yield simulation
    assert simulation.take_violations() == []


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder of its own, in which `script` is saved as script.py."""

    def run(*arguments, script="", status=0, **environment):
        (tmp_path / "script.py").write_text(textwrap.dedent(script))
        clean = {name: value for name, value in os.environ.items() if name not in ("MEMRES_STACK", "RANK")}
        command = [sys.executable, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=clean | environment, capture_output=True, text=True, timeout=300, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run

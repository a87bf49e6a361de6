"""Options and fixtures of all the checks."""

import functools
from collections.abc import Callable
from pathlib import Path

import granite as granite_files
import pytest
from reference import make_twin
from sources import llama_source, llama_template


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--backend", default="cpu", help="the backend that is compared with the references")
    parser.addoption("--slow", action="store_true", help="also run the checks that take minutes")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


@pytest.fixture(scope="session")
def backend(pytestconfig: pytest.Config) -> list[str]:
    """The options that choose the backend."""
    return ["--backend", pytestconfig.getoption("--backend")]


@pytest.fixture(scope="session")
def twin(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """Writes a tiny twin with Qwen3's vocabulary and template, and these further options of `twin`, once."""
    vocabulary = llama_source() / "models" / "ggml-vocab-qwen2.gguf"
    usual = ["--size", "tiny", "--vocabulary", vocabulary, "--template", llama_template("Qwen-Qwen3-0.6B")]

    @functools.cache
    def make(*options: object) -> Path:
        return make_twin(tmp_path_factory.mktemp("twin") / "twin.gguf", *usual, *options)

    return make


@pytest.fixture(scope="session")
def granite() -> Path:
    """Granite in Q8_0. The first use downloads 2.5 GiB."""
    return granite_files.q8_0()

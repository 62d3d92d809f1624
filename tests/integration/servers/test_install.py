"""A server's folder is reused only if it was built to the end, from today's recipe."""

import pytest

from tests.servers import install


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setattr(install, "STORE", tmp_path / "store")


def files_after(recipe, name, *, interrupted=False):
    def build(folder):
        folder.mkdir()
        (folder / name).touch()
        if interrupted:
            raise InterruptedError

    return [path.name for path in install.built("engine", recipe, build).glob("[a-z]*")]


def test_a_whole_install_is_reused():
    files_after("engine==1", "first")
    assert files_after("engine==1", "second") == ["first"]


def test_an_interrupted_install_is_made_afresh():
    with pytest.raises(InterruptedError):
        files_after("engine==1", "first", interrupted=True)
    assert files_after("engine==1", "second") == ["second"]


def test_another_pin_replaces_the_install():
    files_after("engine==1", "first")
    assert files_after("engine==2", "second") == ["second"]

"""An install hint names the checkout, and never a package that pip would look for on PyPI."""

import shlex

from stages.protocol.extras import install_hint


def test_a_checkout_is_named_as_one_word_of_the_command(tmp_path):
    (checkout := tmp_path / "it's $HOME").mkdir()
    (checkout / "pyproject.toml").touch()
    assert shlex.split(install_hint("s3", str(checkout)).split("`")[1]) == ["pip", "install", "-e", f"{checkout}[s3]"]


def test_an_installed_copy_sends_the_user_to_the_checkout(tmp_path):
    assert install_hint("s3", str(tmp_path)) == "run `pip install '.[s3]'` in modelkiln's checkout"

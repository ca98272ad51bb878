"""Hashing the files of a folder."""

import os

from pipeline.digests import FOLDER, Digests


def test_what_has_no_content_hides_no_other_file_of_a_folder(tmp_path):
    (folder := tmp_path / "footage").mkdir()
    (folder / "a").symlink_to("nowhere")
    (folder / "b").symlink_to(tmp_path)
    (folder / "c").symlink_to("c")
    os.mkfifo(folder / "d")
    found = []
    for content in ("old", "newer"):
        (folder / "e.png").write_text(content)
        found.append(Digests(str(tmp_path / "digests")).of({"footage": str(folder)}))
    assert found[0]["footage"] == FOLDER and [*found[0]] == ["footage", "footage/e.png"] and found[0] != found[1]

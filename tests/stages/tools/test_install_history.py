"""An install, or its undoing, that is cut off at any change to the disk leaves no mix, and can be undone."""

import itertools
import os

import pytest

from modelkiln_runtime.errors import KilnError
from stages.protocol.install import FindInstall, Undo
from stages.tools.install import history, run

OTHERS = {"notes.txt": "mine", "model.pkl.p12": "a key"}
CHUNKS = {"model.pkl.chunk01of02": "1", "model.pkl.chunk02of02": "2", "model.pkl.chunkmanifest": "2"}
FORMS = {
    "whole": {"model.pkl": "whole"},
    "chunks": CHUNKS | {"warp.pkl": "a"},
    "chunks over a whole file": CHUNKS | {"model.pkl.chunk01of02": "3", "model.pkl": "hidden", "warp.pkl": "b"},
    "two files": {"model.pkl": "other", "warp.pkl": "c"},
}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def files_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != history.HISTORY}


def loaded(files, names=("model.pkl", "warp.pkl")):
    """What a fork would read for each file. Its index of chunks wins over a whole file."""
    found = {name: files.get(name) for name in names}
    if "model.pkl.chunkmanifest" in files:
        chunks = [files.get(f"model.pkl.chunk0{number}of02") for number in (1, 2)]
        found["model.pkl"] = "+".join(chunks) if all(chunks) else None
    return {(name, content) for name, content in found.items() if content}


def install(folder, files):
    with history.opened(folder) as earlier:
        write((swap := history.Swap(folder, earlier[-1].number + 1 if earlier else 1)).new, files)
        record = history.InstallRecord(1, "m", {name: history.file_sha256(swap.new / name) for name in files})
        swap.put_in(record, history.forms_of(["model.pkl", "warp.pkl"], folder))


def undo(folder):
    run.run(Undo(str(folder), run.run(FindInstall(str(folder), None), None)), None)


def is_killed_at(count, work, *arguments):
    """Runs the work in a child process, which dies without tidying up just before its `count`th change."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, 9)
        return status == 9
    changes = itertools.count()
    for name in ("link", "unlink", "replace", "mkdir", "rmdir"):
        real = getattr(os, name)
        setattr(os, name, lambda *a, real=real, **k: os._exit(9) if next(changes) == count else real(*a, **k))
    os.fsync = lambda descriptor: None
    try:
        work(*arguments)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.parametrize(("old", "new"), [("chunks over a whole file", "two files"), ("two files", "chunks")])
@pytest.mark.parametrize("killed", ["install", "undo"])
def test_a_kill_at_any_point(tmp_path, monkeypatch, old, new, killed):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    before, after = FORMS[old] | OTHERS, FORMS[new] | OTHERS
    for count in itertools.count():
        write(folder := tmp_path / str(count), before)
        if killed == "undo":
            install(folder, FORMS[new])
        was_killed = is_killed_at(count, *((install, folder, FORMS[new]) if killed == "install" else (undo, folder)))
        left = files_in(folder)
        assert loaded(left) <= loaded(before) or loaded(left) <= loaded(after), left
        assert was_killed or left == (after if killed == "install" else before)
        if left != before:
            undo(folder)
        assert files_in(folder) == before
        if not was_killed:
            break
    assert count > 10


def test_one_file_is_never_missing(tmp_path):
    for count in itertools.count():
        write(folder := tmp_path / str(count), {"model.pkl": "old"})
        was_killed = is_killed_at(count, install, folder, {"model.pkl": "new"})
        assert files_in(folder) in ({"model.pkl": "old"}, {"model.pkl": "new"})
        if not was_killed:
            break


def test_an_undo_that_is_repeated_after_a_dropped_link_undoes_nothing_more(tmp_path):
    write(tmp_path, FORMS["whole"])
    install(tmp_path, FORMS["chunks"])
    for _ in range(2):
        run.run(Undo(str(tmp_path), 1), None)
    assert os.listdir(tmp_path) == ["model.pkl"]


def test_an_undo_spares_what_a_later_install_or_the_fork_has_put_there(tmp_path):
    install(tmp_path, FORMS["whole"])
    install(tmp_path, FORMS["whole"])
    with pytest.raises(KilnError, match="undo any later install first"):
        run.run(Undo(str(tmp_path), 1), None)
    write(tmp_path, CHUNKS)
    with pytest.raises(KilnError, match="chunk01of02 has been replaced"):
        undo(tmp_path)
    assert files_in(tmp_path) == FORMS["whole"] | CHUNKS


def test_a_file_that_the_install_left_in_place_is_kept_from_a_later_edit(tmp_path):
    write(tmp_path, stock := FORMS["two files"])
    install(tmp_path, stock | {"model.pkl": "new"})
    write(tmp_path, {"warp.pkl": "rebuilt in place"})
    (tmp_path / "warp.pkl").unlink()
    undo(tmp_path)
    assert files_in(tmp_path) == stock


def test_old_installs_are_dropped_and_the_files_from_before_the_first_stay(tmp_path):
    write(tmp_path, {"model.pkl": "the fork's own"})
    for number in range(8):
        install(tmp_path, {"model.pkl": f"build {number}"})
        with history.opened(tmp_path) as swaps:
            history.prune(swaps)
    assert len([*tmp_path.glob(f"{history.HISTORY}/*/old/*")]) == 4
    for earlier in ("build 6", "build 5", "build 4", "the fork's own"):
        undo(tmp_path)
        assert files_in(tmp_path) == {"model.pkl": earlier}


def test_a_file_that_was_put_there_between_two_installs_is_never_dropped(tmp_path):
    for number in range(7):
        install(tmp_path, {"model.pkl": f"build {number}"})
        write(tmp_path, {"model.pkl": "by hand"} if number == 1 else {})
        with history.opened(tmp_path) as swaps:
            history.prune(swaps)
    assert "by hand" in [path.read_text() for path in tmp_path.glob(f"{history.HISTORY}/*/old/*")]

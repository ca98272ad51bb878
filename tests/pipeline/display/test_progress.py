"""A build as it is shown: on a terminal, through a pipe and as JSON lines."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import subprocess
import termios

import pytest

from modelkiln_runtime.files import file_sha256
from stages.protocol.synthetic import FAMILIES
from stages.synthetic.build import write_model
from tests.support.http_server import serve
from tests.support.kiln import TINY

ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
COLOURS = re.compile(r"\x1b\[(?:\d+;)*[39]\d(?:;\d+)*m")


def on_terminal(kiln, *arguments, columns=80, **env):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, columns, 0, 0))
    environment = kiln.environment(**{"TERM": "xterm", "CI": "", "NO_COLOR": "", "COLUMNS": str(columns), **env})
    command, chunks = [*kiln.command, *arguments], []
    with subprocess.Popen(command, cwd=kiln.folder, env=environment, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends on Linux
            while chunk := os.read(ours, 1 << 16):
                chunks.append(chunk)
    os.close(ours)
    return b"".join(chunks).decode()


def events(result):
    return [json.loads(line) for line in result.output.splitlines()]


def test_a_terminal_gets_a_row_for_each_running_step_and_its_cursor_back(kiln):
    shown = on_terminal(kiln.registry({"m": TINY}), "-a", "fetch")
    assert re.search(r"fetch:m:network +[\d.]+ s\s+.*\d+%  0 of 1 steps", ESCAPES.sub("", shown))
    assert COLOURS.search(shown) and shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l") >= 0
    assert ESCAPES.sub("", shown).endswith("1 built, 0 restored, 0 fresh, 0 failed\r\n")
    assert not COLOURS.search(on_terminal(kiln, "-a", "fetch", NO_COLOR="1"))


def test_ci_gets_plain_lines_even_on_a_terminal(kiln):
    shown = on_terminal(kiln.registry({"m": TINY}), "fetch", CI="true", NO_COLOR="1")
    assert "\x1b" not in shown and re.match(r"(built|restored) +fetch:m:network", shown)


def test_status_fits_a_narrow_terminal(kiln):
    kiln.registry({"a_model_with_a_long_name": TINY})
    shown = on_terminal(kiln, "status")
    assert COLOURS.search(shown) and max(map(len, ESCAPES.sub("", shown).splitlines())) <= 80
    assert all(kind in shown for kind in ("fetch", "metadata", "compile", "validate", "selftest", "split", "release"))


def test_json_lines_rise_within_the_callers_range_and_count_bytes(lone_kiln, tmp_path):
    write_model(model := tmp_path / "net.onnx", FAMILIES["network"]["network"], 0, "small")
    with serve() as server:
        source = {"url": server.add("net.onnx", model.read_bytes()), "sha256": file_sha256(model)}
        lone_kiln.registry({name: {"onnx": {"network": source}} for name in "ab"})
        lines = events(lone_kiln.run("progress=json", "progress_range=0.2:0.9", "-n", "1", "fetch"))
    fractions = [line["fraction"] for line in lines]
    assert fractions == sorted(fractions) and (fractions[0], fractions[-1]) == (0.2, 0.9) and len(set(fractions)) > 2
    assert (model.stat().st_size, "bytes") in [(line.get("done"), line.get("unit")) for line in lines]
    assert (lines[0]["event"], lines[-1]["ok"], lines[-1]["counts"]["built"]) == ("begin", True, 2)
    assert [line["fraction"] for line in events(lone_kiln.run("progress=json", "fetch"))] == [0, 1]


def test_a_failed_build_stops_short_of_the_end_and_gives_cause_and_log(kiln):
    kiln.registry({"m": {"onnx": {"network": "net.onnx"}}}).write("net.onnx", "<html></html>")
    end = events(kiln.fail("progress=json"))[-1]
    (failure,) = end["failures"]
    assert not end["ok"] and end["fraction"] < 1 and end["releases"] == {}
    assert f"fetch:m:network failed: {failure['cause']}\n  log: {failure['log']}\n" in kiln.fail().output


@pytest.mark.parametrize("text", ["0.9:0.2", "0,2:0,9", "nan:1"])
def test_a_range_that_is_none_is_refused(kiln, text):
    assert "as in 0.2:0.9" in kiln.registry({"m": TINY}).fail(f"progress_range={text}").output

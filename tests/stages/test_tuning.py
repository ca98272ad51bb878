"""`optimize`, `doit tune` and the tuning file, through the real command."""

import json
import re
import shutil
import signal
import time

import pytest

from modelkiln_runtime.errors import KilnError
from stages.protocol import tuning_file
from tests.support.kiln import TINY
from tests.support.layer_builder import Builder, odd_network
from tests.support.trees import released

KEY, OTHER_KEY = "0123456789abcdef", "fedcba9876543210"
SUBJECT = "0123456789ab@01234567"


def entries(kiln):
    return tuning_file.read_entries(kiln.folder / "tuning.txt", "cpu")


def kernels(kiln, model):
    return json.loads((kiln.build(model) / "records/network.kernels.json").read_text())


def artifact(kiln, model, target="cpu"):
    return (kiln.build(model, target) / "network_tinygrad.pkl").read_bytes()


def one_layer(kiln, name, width, seed=0):
    build = Builder((12, 16), seed=seed)
    folder = build.save(kiln.folder / name, build.op("MatMul", "x", build.weight(16, width)))
    return {"onnx": {"network": str(folder / "model.onnx")}}


def test_an_optimised_model_of_odd_sizes_passes_validation_against_its_source(kiln):
    source = odd_network(kiln.folder / "odd", "float16")
    result = kiln.registry({"odd": {"onnx": {"network": str(source / "model.onnx")}}}).run("validate:odd")
    assert "prepare:odd:network" in result.ran and (kiln.build("odd") / "prepared").exists()
    assert b"*restrict" in artifact(kiln, "odd")


def test_optimize_false_gives_the_stock_build(kiln):
    kiln.registry({"tiny": TINY}, targets={"cpu": {"optimize": False}})
    kiln.run("compile:tiny")
    assert not (kiln.build("tiny") / "prepared").exists()
    assert b"*restrict" not in artifact(kiln, "tiny")


@pytest.mark.parametrize(("target", "is_on"), [("cuda", True), ("qcom", False), ("metal", False), ("amd-egpu", False)])
def test_only_measured_hardware_is_optimised_by_default(kiln, target, is_on):
    kiln.registry({"tiny": TINY}).run("prepare:tiny", f"target={target}")
    assert (kiln.build("tiny", target) / "prepared").exists() == is_on


@pytest.mark.slow
def test_a_changed_entry_makes_only_its_users_stale(lone_kiln):
    kiln = lone_kiln
    kiln.registry({"a": one_layer(kiln, "a", 8), "twin": one_layer(kiln, "twin", 8, 1), "b": one_layer(kiln, "b", 24)})
    kiln.run("compile")
    (key,), untuned = kernels(kiln, "a"), artifact(kiln, "a")
    users = {"compile:a:network", "compile:twin:network"}

    kiln.write("tuning.txt", f"version 1\ncpu {key} order=0,1,2 tiles=5,1,1 vector=1x4\n")
    assert kiln.run("compile").built == users
    assert b"float_x4" in artifact(kiln, "a") and b"float_x4" not in untuned

    with (kiln.folder / "tuning.txt").open("a") as file:
        file.write(f"cpu {KEY} tinygrad\ncuda {key} none\ncpu {kernels(kiln, 'b')[0]} default\n")
    assert kiln.run("compile").ran == set()
    shutil.rmtree(kiln.folder / "artifacts")
    assert users <= kiln.run("compile:a", "compile:twin").restored

    kiln.write("tuning.txt", "version 1\n")
    assert kiln.run("compile:a").restored == {"compile:a:network"}
    assert artifact(kiln, "a") == untuned


@pytest.mark.parametrize("options", ["order=0,1 tiles=99,1 vector=0x8", "UPCAST:7:4"])
def test_an_entry_that_no_longer_applies_is_skipped_with_a_note(kiln, options):
    kiln.registry({"a": one_layer(kiln, "a", 8)}).run("compile:a")
    (key,) = kernels(kiln, "a")
    kiln.write("tuning.txt", f"version 1\ncpu {key} {options}\n")
    assert f"skipped the tuning entry of kernel {key}" in kiln.run("compile:a").output
    assert b"*restrict" in artifact(kiln, "a")


def test_the_entries_of_a_gpus_kernels_are_said_to_be_unused(kiln):
    kiln.registry({"tiny": TINY}, target="cuda").write("tuning.txt", f"version 1\ncuda {KEY} tile=16x8 warps=4\n")
    assert "options for 1 kernel of cuda, which are unused" in kiln.run("fetch").output


def test_a_search_goes_on_where_its_time_ran_out(kiln):
    kiln.registry({"tiny": TINY})
    assert "run it again to go on" in kiln.run("tune:tiny", "minutes=0.0001").output
    first = entries(kiln)
    assert len(first) == 1
    kiln.run("tune:tiny", "minutes=0.0001")
    assert len(entries(kiln)) == 2 and first.items() < entries(kiln).items()
    kiln.run("validate:tiny")
    assert set(entries(kiln)) <= set(kernels(kiln, "tiny"))


def test_tuning_and_the_tasks_after_it_make_one_report(kiln):
    words = ("tune:tiny", "metadata:tiny", "minutes=0.0001")
    assert "no task matches" in kiln.registry({"tiny": TINY}).fail("tune:tiny", "release:tinny", words[-1]).output
    assert not entries(kiln)
    tasks = json.loads(kiln.run(*words, "-r", "json").output)["tasks"]
    results = {task["name"]: task["result"] for task in tasks}
    assert len(results) == len(tasks) and results["tune:tiny"] == results["fetch:tiny:network"] == "success"

    kiln.run(*words, "progress=json", "-o", "events")
    begin, *between, end = lines = [json.loads(line) for line in (kiln.folder / "events").read_text().splitlines()]
    assert (begin["event"], end["event"], end["ok"], end["counts"]["built"]) == ("begin", "end", True, 1)
    assert not {"begin", "end"} & {line["event"] for line in between}
    assert begin["steps"] == sum(end["counts"].values()) == len(tasks)
    fractions = [line["fraction"] for line in lines]
    assert fractions == sorted(fractions) and fractions[-2] < fractions[-1] == 1


@pytest.mark.slow
def test_an_interrupted_search_keeps_what_it_found(kiln):
    kiln.registry({"odd": {"onnx": {"network": str(odd_network(kiln.folder / "odd") / "model.onnx")}}})
    with kiln.start("tune:odd", "minutes=0.3") as process:
        while not entries(kiln) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[0] and process.returncode == 130
    found = entries(kiln)
    done, total = re.search(r"(\d+) of (\d+) kernels are in", kiln.run("tune:odd", "minutes=0.4").output).groups()
    assert found and found.items() < entries(kiln).items() and len(entries(kiln)) == int(done) <= int(total)
    kiln.run("validate:odd")
    assert set(entries(kiln)) <= set(kernels(kiln, "odd"))


def test_a_pattern_does_not_start_a_search(kiln):
    assert "tune:tiny" not in kiln.registry({"tiny": TINY}).run("*:tiny").ran
    assert not (kiln.folder / "tuning.txt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("version", "has_ours"), [("0.12.0", False), ("0.13.0", True)])
def test_an_older_tinygrad_gets_a_prepared_graph_and_our_kernels_if_it_can(kiln, version, has_ours):
    kiln.registry({"tiny": TINY}, targets={"cpu": {"tinygrad": str(released(version))}}).run("validate:tiny")
    assert (kiln.build("tiny") / "prepared").exists()
    assert (b"*restrict" in artifact(kiln, "tiny")) == has_ours


def test_a_file_as_an_editor_saves_it_reads_the_same_and_can_be_added_to(tmp_path):
    path = tmp_path / "tuning.txt"
    path.write_bytes(f"\ufeff# mine\r\n\r\nversion  1\r\n cpu\t{KEY}  UPCAST:0:4   LOCAL:0:2 # why".encode())
    tuning_file.add_entry(path, "cpu", OTHER_KEY, "none", "a remark")
    tuning_file.add_entry(path, "cpu", KEY, "none", "a second search of the same kernel")
    assert tuning_file.read_entries(path, "cpu") == {KEY: "UPCAST:0:4 LOCAL:0:2", OTHER_KEY: "none"}
    assert "# mine" in path.read_text()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("version 3\n", "tuning.txt:1: .* upgrade"),
        ("version 1\n<<<<<<< HEAD\n", "tuning.txt:2: '<<<<<<< HEAD' is not"),
        (f"version 1\ncpu {KEY} none\ncpu {KEY} tinygrad\n", "tuning.txt:3: .* earlier line"),
        (f"version 2\ncpu {SUBJECT} kept FLOAT16=1\n", "tuning.txt:2: 'FLOAT16=1' is nothing that `tune` switches"),
        (f"version 2\ncuda {SUBJECT} kept TC_OPT=two\n", "tuning.txt:2: 'TC_OPT=two' is nothing"),
        (f"version 2\ncpu {SUBJECT} best TC_OPT=2\n", "tuning.txt:2: 'best TC_OPT=2' is not a result"),
    ],
)
def test_a_damaged_file_is_refused_by_its_line(tmp_path, text, complaint):
    (path := tmp_path / "tuning.txt").write_text(text)
    with pytest.raises(KilnError, match=complaint):
        tuning_file.read_entries(path, "cpu")


@pytest.mark.slow
def test_the_stored_values_of_a_deep_network_share_their_memory(kiln, plain_tinygrad):
    build, image = Builder((1, 16, 32, 32)), "x"
    for _ in range(8):
        image = build.op("Relu", build.conv(image, 16, 16))
    source = build.save(kiln.folder / "deep", image)
    kiln.registry({"deep": {"onnx": {"network": str(source / "model.onnx")}}}).run("validate:deep")
    script = """
        import pickle, sys
        nodes = pickle.load(open(sys.argv[1], "rb")).captured.linear.toposort()
        print(sum(node.nbytes() for node in nodes if node.op.name == "BUFFER"))
    """
    total = int(kiln.python(script, kiln.build("deep") / "network_tinygrad.pkl", **plain_tinygrad))
    assert total < 6 * (16 * 32 * 32 * 4)

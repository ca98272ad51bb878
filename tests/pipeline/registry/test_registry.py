import textwrap

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from modelkiln_runtime.errors import KilnError
from pipeline.plan.plan import make_plan
from pipeline.registry.load import load
from pipeline.registry.sources import MissingSource
from pipeline.target.target import Target
from pipeline.variables import Variables

HASH = "ab" * 32
CLEAN = f"""\
version: 1
cameras: [1928x1208]
targets:
  cpu: {{env: {{IMAGE: "1"}}}}
models:
  one:
    onnx:
      network: {{url: "http://127.0.0.1/a.onnx", sha256: {HASH}}}
  two:
    onnx: {{vision: "mes modèles/v.onnx", policy: "mes modèles/p.onnx"}}
    fused: true
    limits: {{kernels: 130}}
"""


def read(folder, text):
    (folder / "models.yaml").write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
    return load(folder)


def plan_of(folder, text):
    registry = read(folder, text)
    plan = make_plan(registry, Target.of(registry), Variables())
    steps = [(step.name, step.inputs, step.outputs, step.values, step.refusal) for step in plan.steps.values()]
    return steps, plan.needs, plan.on_demand, Target.of(registry).env


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("1928x1208", "1928X1208"),
        CLEAN.replace("[1928x1208]", "1928 \u00d7 1208"),
        CLEAN.replace("[1928x1208]", "[1928x1208, 1928X1208]"),
        CLEAN.replace(HASH, HASH.upper()),
        CLEAN.replace('"1"', "1"),
        CLEAN.replace('"1"', "true"),
        CLEAN.replace("fused: true", "fused: Yes\n    cameras:\n    split:\n    output_slices:"),
        CLEAN.replace("130", '"130"'),
        CLEAN.replace("version: 1", "---\n# a comment\nversion: '1'  ") + "...\n",
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.rstrip(),
        CLEAN.replace("models:", "x-base: &base {fused: true, limits: {kernels: 1}}\nmodels:").replace(
            "fused: true\n", "<<: *base\n"
        ),
    ],
    ids=range(14),
)
def test_what_people_type_gives_the_same_plan(tmp_path, text):
    assert plan_of(tmp_path, text) == plan_of(tmp_path, CLEAN)


@pytest.mark.parametrize("name", ["010", "0.90", "1e3", "2026-01-01", "0x1F", "off", "null", "1_000"])
def test_an_id_that_yaml_would_read_as_something_else_stays_as_typed(tmp_path, name):
    assert list(read(tmp_path, f"version: 1\nmodels:\n  {name}: {{onnx: a.onnx}}").models) == [name]


@pytest.mark.parametrize("digest", ["0" * 63 + "7", "1" * 30 + "e" + "2" * 33])
def test_a_hash_that_looks_like_a_number_stays_a_hash(tmp_path, digest):
    assert read(tmp_path, CLEAN.replace(HASH, digest)).models["one"].sources["network"].sha256 == digest


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("fused:", "fuzed:", 11, "models.two.fuzed: unknown key: did you mean fused?"),
        ("kernels", "kernel", 12, "did you mean kernels?"),
        ("kernels: 130", "kernels:130", 12, "put a space after the colon"),
        ("130", "many", 12, "must be a whole number of 1 or more, but is 'many'"),
        ("  two:", "  one:", 9, "one is given twice, first on line 6"),
        ("  two:", "  ONE:", 9, "differs from one only in case"),
        ("  two:", "  ../two:", 9, "must be a name of up to 64 letters"),
        ("  two:", "  a:b:", 9, "must be a name"),
        ("  two:", '  "two\\n":', 9, "must be a name"),
        ("  two:", "\ttwo:", 9, "indent with spaces, not tabs"),
        ("version: 1", "version:\u00a01", 2, "line 1 has a no-break space"),
        ("version: 1", "```yaml\nversion: 1", 1, "remove the ``` lines"),
        ("1928x1208", "1927x1208", 2, "both sides must be even"),
        ("1928x1208", "100000x100000", 2, "from 2 to 8192"),
        ("1928x1208", "1928", 2, "a width and height"),
        (f", sha256: {HASH}", "", 8, "a URL needs a sha256"),
        (HASH, HASH[1:], 8, "64 hexadecimal digits"),
        ("http://", "file://", 8, "an http:// or https:// URL"),
        ("version: 1", "version: 2", 1, "this modelkiln reads version 1"),
        ("version: 1", "", 1, "`version` is missing"),
        ("version: 1", "version: 1\ntarget: cdua", 2, "did you mean cuda?"),
        ("cpu: {", "car: {extends: qcomm, ", 4, "did you mean qcom?"),
        ("cpu: {", "car: {extends: car, ", 4, "in a circle"),
        ("cpu: {", "car: {", 4, "it has no device"),
        ("fused: true", "frame_skip: 100000", 11, "from 1 to 20"),
        ("fused: true", "split: {scheme: chunk}", 11, "did you mean chunks?"),
        ("fused: true", "split: {limit_mib: 10, part_mib: 50}", 11, "over the limit"),
        ("fused: true", "output_slices: {plan: [0, 990]}", 11, "give them by component"),
        ("fused: true", "output_slices: {plan: [0]}", 11, "a start and a stop"),
        ("fused: true", "tolerance: {atol: nan}", 11, "a number of 0 or more"),
        ("fused: true", "tolerance: {atoll: 1}", 11, "did you mean atol?"),
        ("fused: true", "tolerance: {lead: 0.05}", 11, "lead: {atol: 0.05}"),
        ("fused: true", "tolerance: {lead: {atol: -1}}", 11, "a number of 0 or more"),
        ("fused: true", "tolerance: {atol: {rtol: 1}}", 11, "a number of 0 or more"),
        ("fused: true", "<<: *nowhere", 11, "names no anchor"),
        ("network: {url", "synthetic: splat\n#", 8, "did you mean split?"),
        ("vision:", "visoin:", 10, "did you mean vision?"),
    ],
)
def test_an_error_gives_the_line_and_the_rule(tmp_path, old, new, line, words):
    with pytest.raises(KilnError) as caught:
        read(tmp_path, CLEAN.replace(old, new))
    assert str(caught.value).startswith(f"models.yaml:{line}: ")
    assert words in str(caught.value)


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(KilnError, match=r"models.yaml:10: .* save the file as UTF-8"):
        read(tmp_path, CLEAN.encode("cp1252"))


BOMB = "x-0: &a0 [x, x]\n" + "".join(f"x-{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 60))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOMB, "over 500000 values"),
        ("models: " + "[" * 30 + "]" * 30, "nested more than 20 deep"),
        ("models: " + "[" * 200_000, "nest"),
        ("models: &a {one: *a}", "names no anchor that is complete"),
        ("#" * 5_000_000, "larger than 4 MiB"),
        ("models: {m: {onnx: a.onnx, <<: !!python/object/apply:os.system [x]}}", "merges a mapping"),
    ],
    ids=["aliases", "depth", "abyss", "cycle", "size", "tag"],
)
def test_an_absurd_registry_is_refused_under_a_cap_on_memory_and_time(kiln, text, words):
    kiln.write("models.yaml", "version: 1\n" + text)
    kiln.command = ["sh", "-c", 'ulimit -v 500000; ulimit -t 10; exec "$@"', "sh", *kiln.command]
    result = kiln.fail()
    assert (result.status, len(result.output.splitlines())) == (2, 1)
    assert words in result.output


@pytest.mark.parametrize(
    ("files", "onnx", "expected"),
    [
        (["Driving_Vision.ONNX", "driving_policy.onnx", "dm.onnx", "notes.txt"], "m", ["vision", "policy"]),
        (["vision.onnx", "._vision.onnx", "on_policy.onnx"], "m", ["vision", "policy"]),
        (["vision.onnx", "policy.onnx", "offpolicy.onnx"], "m", ["vision", "on_policy", "off_policy"]),
        (["vision.onnx", "policy.onnx", "supercombo.onnx"], "m", ["supercombo"]),
        (["vision.onnx", "policy.onnx", "supercombo.onnx"], "{folder: m, prefer: split}", ["vision", "policy"]),
        (["dmonitoring_model.onnx"], "m", ["dmonitoring"]),
    ],
)
def test_file_names_tell_the_components(tmp_path, files, onnx, expected):
    (tmp_path / "m").mkdir()
    for name in files:
        (tmp_path / "m" / name).touch()
    assert list(read(tmp_path, f"version: 1\nmodels: {{m: {{onnx: {onnx}}}}}").models["m"].sources) == expected


def test_two_files_for_one_component_are_never_guessed_between(tmp_path):
    for name in ("vision.onnx", "old_vision.onnx", "policy.onnx"):
        (tmp_path / name).touch()
    source = read(tmp_path, "version: 1\nmodels: {m: {onnx: .}}").models["m"].sources["vision"]
    assert isinstance(source, MissingSource)
    assert "old_vision.onnx and vision.onnx are both its vision" in source.problem


def test_a_target_inherits_and_overrides(tmp_path):
    targets = "{car: {extends: qcom, env: {IMAGE: 2, NOLOCALS: }}, van: {extends: car, tinygrad: fork}}"
    van = Target.of(read(tmp_path, f"version: 1\ntargets: {targets}"), "van")
    assert (van.device, van.env["IMAGE"], van.env["FLOAT16"], van.tinygrad) == ("QCOM", "2", "1", tmp_path / "fork")
    assert "NOLOCALS" not in van.env


def _places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _places(value[key], (*path, key))


KEYS = st.sampled_from(["onnx", "url", "path", "env", "DEV", "extends", "cameras", "split", "synthetic", "plan"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(max_size=4), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.sampled_from(list(_places(yaml.safe_load(CLEAN)))[1:]), VALUES)
def test_any_value_anywhere_gives_a_plan_or_an_error_with_a_line(tmp_path_factory, place, value):
    data = parent = yaml.safe_load(CLEAN)
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    try:
        steps, needed, *_ = plan_of(tmp_path_factory.getbasetemp(), yaml.safe_dump(data))
    except KilnError as error:
        assert str(error).startswith("models.yaml:")
    else:
        assert {need for needs in needed.values() for need in needs} <= {name for name, *_ in steps}

"""What an export refuses: bad options, models that do not fit, and files that are wrong."""

import re
import textwrap

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.registry.load import load
from tests.support.exporting import echo_entry
from tests.support.kiln import TINY

pytestmark = pytest.mark.slow


def causes(result):
    return dict(re.findall(r"^(\S+) failed: (.*)", result.output, re.MULTILINE))


@pytest.mark.parametrize(
    ("exports", "message"),
    [
        ("[starpilto]", r"5.*no format 'starpilto'.*starpilot"),
        ("\n      starpilot:\n        contaner: oob", r"7.*unknown key.*container"),
        ("{starpilot: {container: obb}}", r"no 'obb'.*oob"),
        ("{starpilot: oob}", r"must be a mapping"),
        ("{iq_egpu: {format: 6}}", r"no '6'"),
        ("{iq_warp: {container: oob}}", r"unknown key"),
        ("[starpilot, {starpilot: {container: oob}}]", r"listed twice"),
        ("{starpilot: {split: {limit_mib: 2, part_mib: 3}}}", r"over the limit"),
    ],
)
def test_a_bad_export_is_named_with_its_line(kiln, exports, message):
    kiln.write("models.yaml", f"version: 1\nmodels:\n  m:\n    onnx: {{synthetic: split}}\n    exports: {exports}\n")
    with pytest.raises(KilnError, match=re.compile(message, re.DOTALL)):
        load(kiln.folder)


@pytest.mark.parametrize(
    "exports", ["iq_egpu", "[iq_egpu]", "{iq_egpu: }", "{iq_egpu: {format: }}", "[{iq_egpu: {format: 2}}]"]
)
def test_every_spelling_of_an_export_means_the_same(kiln, exports):
    kiln.write("models.yaml", f"version: 1\nmodels:\n  m:\n    onnx: {{synthetic: split}}\n    exports: {exports}\n")
    assert load(kiln.folder).models["m"].exports["iq_egpu"].format == 2


def test_a_model_that_does_not_fit_is_refused_before_any_compile(kiln):
    def v26(**options):
        return {"starpilot": {"catalog": "v26", **options}}

    refused = {
        "network": (TINY | {"exports": "starpilot"}, "no driving model"),
        "recurrent": (echo_entry(kiln, "recurrent", "starpilot"), "features_buffer and a history of desires"),
        "blind": (echo_entry(kiln, "split", "starpilot", cameras=[]), "no `cameras`"),
        "driving": (echo_entry(kiln, "split", "dmonitoring"), "needs a `dmonitoring` component"),
        "small": (echo_entry(kiln, "split", "iq_warp"), "512x256"),
        "split": (echo_entry(kiln, "split", "iq_egpu"), "only a supercombo"),
        "stateful": (echo_entry(kiln, "stateful", {"iq_egpu": {"format": 1}}), "states"),
        "old": (echo_entry(kiln, "supercombo_20hz", "iq_egpu"), "use `format: 1`"),
        "states": (echo_entry(kiln, "supercombo", {"iq_egpu": {"format": 4}}), "use `format: 2` or 3"),
        "zoom": (echo_entry(kiln, "supercombo", {"iq_egpu": {"format": 3}}, cameras=["16x8"]), "16x8 is smaller"),
        "layout": (echo_entry(kiln, "split", "openpilot"), "would be bare, ring or warp_history"),
        "retargeted": (
            echo_entry(kiln, "split", {"openpilot": {"layout": "bare", "retargetable": True}}),
            "remove `retargetable`",
        ),
        "skip": (echo_entry(kiln, "split", "sunnypilot", frame_skip=2), "frame_skip of 4"),
        "plain": (echo_entry(kiln, "split", v26(container="plain")), "only the arena"),
        "v7": (echo_entry(kiln, "split", v26(), behavior_version="v7"), "from v8 to v16"),
        "wheel": (echo_entry(kiln, "split", v26(), behavior_version="v8"), "tinygrad's commit"),
    }
    kiln.registry({name: entry for name, (entry, _) in refused.items()})
    result = kiln.fail("--continue", "compile:*:[!w]*")  # a warp needs no model
    assert not [name for name in result.ran if name.startswith(("prepare:", "compile:"))]
    found = {task.split(":")[1]: cause for task, cause in causes(result).items() if task.startswith("metadata:")}
    assert found.keys() == refused.keys()
    for name, (_, message) in refused.items():
        assert message in found[name], name


@pytest.fixture
def add_format(kiln, tmp_path):
    """Gives the kiln a copy of the code, and returns a function that adds to it a variant of StarPilot's format."""
    kiln.own_code(tmp_path / "code")

    def add_format(name, body):
        head = "import os\nfrom dataclasses import replace\nfrom stages.forks.starpilot.export_starpilot import *\n"
        text = f"{head}class Variant(StarPilot):\n{textwrap.indent(textwrap.dedent(body), '    ')}\nFORMAT = Variant\n"
        (kiln.code / f"stages/forks/starpilot/export_{name}.py").write_text(text)

    return add_format


def with_entry(key, value):
    return f"""
        def files(self, subject):
            (described,) = super().files(subject).values()
            return {{"bundle.pkl": Pickle(described.content | {{{key!r}: {value}}})}}
    """


def test_a_format_is_one_new_file_and_its_edits_are_seen(kiln, add_format):
    add_format("mine", with_entry("fork", 1))
    kiln.registry({"m": echo_entry(kiln, "split", ["mine"])}).run("export")
    before = (kiln.build("m") / "mine/bundle.pkl").read_bytes()
    add_format("mine", with_entry("fork", 1000))
    assert kiln.run("export").ran == {
        "metadata:m:export_mine",
        "bundle:m:mine",
        "validate:m:export_mine",
        "validate:m:long_mine",
        "export:m:mine",
    }
    assert (kiln.build("m") / "mine/bundle.pkl").read_bytes() != before


FAULTS = {
    "skip": (with_entry("frame_skip", 3), "contents: bundle.pkl has a `frame_skip` of 3"),
    "queue": (
        """
        def consumer(self, content):
            return super().consumer(content | {"frame_skip": 3})
        """,
        "consumer: as img_q the fork passes uint8 (4, 6, 4, 8)",
    ),
    "unsteady": (with_entry("stamp", "os.getpid()"), "contents: stamp"),
    "order": (
        """
        def consumer(self, content):
            signature = super().consumer(content)
            return replace(signature, packed=dict(reversed(signature.packed.items())))
        """,
        "consumer: the fork packs",
    ),
    "layout": (
        """
        def signature(self, subject):
            signature = super().signature(subject)
            warped = replace(signature.arguments["warped"], shape=(2, 6, 32))
            return replace(signature, arguments=signature.arguments | {"warped": warped})

        def consumer(self, content):
            return None
        """,
        "drive: model refuses the result of the warp",
    ),
    "disturbed": (
        """
        def consumer(self, content):
            step, warp = content["run_policy"], content[128, 64]

            class Disturbed(type(step)):
                def __call__(self, **arguments):
                    return tuple(output + 1 for output in super().__call__(**arguments))

            class Disturbing(type(warp)):
                def __call__(self, **arguments):
                    step.__class__ = Disturbed
                    return super().__call__(**arguments)

            warp.__class__ = Disturbing
        """,
        "history: feat_q does not drop its oldest row and add the newest",
    ),
}


def test_validate_catches_a_faulty_format(kiln, add_format):
    for name, (body, _) in FAULTS.items():
        add_format(name, body)
    kiln.registry({"m": echo_entry(kiln, "split", list(FAULTS), cameras=["128x64"])})
    found = causes(kiln.fail("--continue", "validate"))
    assert found.keys() == {f"validate:m:export_{name}" for name in FAULTS}
    for name, (_, message) in FAULTS.items():
        assert message in found[f"validate:m:export_{name}"]
        assert not (kiln.build("m") / name).exists()


def test_a_damaged_bundle_neither_validates_nor_ships(kiln):
    kiln.registry({"m": echo_entry(kiln, "split", ["starpilot"])}).run()
    released = kiln.manifest("m")
    (bundle,) = (kiln.build("m") / "bundles/starpilot").iterdir()
    bundle.write_bytes(bundle.read_bytes()[:-100])
    for task in ("export:m:starpilot", "split:m"):
        kiln.run("--single", task)
    assert "starpilot has changed since it was validated" in kiln.fail("--single", "release:m").output
    assert "truncated or damaged" in kiln.fail("--single", "validate:m:export_starpilot").output
    assert kiln.manifest("m") == released


def test_a_limit_holds_for_the_export_s_own_jit(kiln):
    kiln.registry({"m": echo_entry(kiln, "split", ["starpilot"], limits={"kernels": 2})})
    assert "kernels: it has" in causes(kiln.fail("export"))["validate:m:export_starpilot"]

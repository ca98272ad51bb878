"""Whatever value a manifest holds, `load` and `verify` work or name the fault, within a cap on memory and time."""

import json
import shutil

import pytest

FUZZ = """
    import json, random, resource, signal, sys
    from pathlib import Path
    import numpy as np
    import modelkiln_runtime
    from modelkiln_runtime.errors import KilnError
    from modelkiln_runtime.verify import verify

    ODD = [None, True, 0, -1, 1, 3, 10**6, 10**30, 0.5, "", "x", "x" * 300, "\\0", "\\ud800", "step", "object", "int8",
           [], {}, [0], [-1, -1], [2, 2], [10**5] * 3, [1] * 99, [None, None], [[2, 2]], {"x": "y"}]

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield value, key
            yield from places(value[key])

    def mutated(text, chance):
        record = json.loads(text)
        holder, key = chance.choice(list(places(record)))
        odd, way = chance.choice(ODD), chance.random()
        if way < 0.8:
            holder[key] = chance.choice([each for each in ODD if type(each) is type(holder[key])] or ODD)
        elif way < 0.85:
            holder[key] = odd
        elif (taken := holder.pop(key)) and isinstance(holder, dict) and isinstance(odd, str):
            holder[odd] = taken
        return json.dumps(record)

    def use(folder):
        model = modelkiln_runtime.load(folder)
        if model.family == "network":
            return model.run(**{name: np.zeros(shape) for name, shape in model.input_shapes.items()})
        frame = np.zeros(modelkiln_runtime.nv12_layout(384, 256).size, np.uint8)
        return model.step(frame, frame, np.eye(3), np.eye(3), traffic_convention=[1, 0])

    folder, refused = Path(sys.argv[1]), 0
    text = (folder / "manifest.json").read_text()
    use(folder)
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    for seed in range(int(sys.argv[2])):
        signal.alarm(60)
        (folder / "manifest.json").write_text(mutated(text, random.Random(seed)))
        try:
            verdict = verify(folder)
            use(folder)
        except KilnError as error:
            refused += 1
            assert "allocate" not in f"{error} {verdict}" and "MemoryError" not in f"{error} {verdict}", seed
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    print(refused)
"""


@pytest.mark.parametrize("model", ["split", "split_fused"])
def test_any_value_anywhere_gives_a_model_or_a_clear_error(echoes, tmp_path, model):
    folder = shutil.copytree(echoes.release(model), tmp_path / model)
    assert 10 < int(echoes.python(FUZZ, folder, 40, DEV="CPU")) < 40


def test_verify_names_a_manifest_that_is_absurd_or_contradicts_itself(echoes, tmp_path):
    edits = {
        "frame_skip is not from 1 to 20": lambda record: record.update(frame_skip=10**9),
        "the signature of step does not fit": lambda record: record.update(frame_skip=2),
        "make a split model, not a network one": lambda record: record.update(family="network"),
        "reaches past the output": lambda record: record["interfaces"]["policy"]["slices"].update(plan=[0, 990]),
        "were changed after the build": lambda record: record["interfaces"]["vision"]["slices"].pop("echo_img"),
        "img cannot have the shape": lambda record: record["units"]["vision"]["signature"]["arguments"]["img"].update(
            shape=[10**5] * 3
        ),
    }
    for index, edit in enumerate(edits.values()):
        edit(record := echoes.manifest("split_fused"))
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "manifest.json").write_text(json.dumps(record))
    output = echoes.fail("verify", tmp_path).output
    assert [words for words in edits if words not in output] == []

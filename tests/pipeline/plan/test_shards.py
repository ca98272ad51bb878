"""`shard=2/5`"""

import pytest

from modelkiln_runtime.errors import KilnError
from pipeline.plan.plan import Shard
from tests.support.small_onnx import write_dense


def test_shards_divide_the_models_and_adding_one_moves_no_other(kiln):
    def share(names, shard):
        kiln.registry({name: {"onnx": {"network": "m.onnx"}} for name in names})
        return "".join(sorted(task.split(":")[1] for task in kiln.run(f"shard={shard}", "fetch").ran))

    write_dense(kiln.folder / "m.onnx")
    assert (share("abcdef", "1/2"), share("gfedcba", "2/2")) == ("cde", "abfg")  # in every version
    assert "holds none of these models" in kiln.run("shard=1/999", "validate").output


@pytest.mark.parametrize("text", ["0/5", "6/5", "2", "", "a/b", "1/0"])
def test_a_shard_that_does_not_exist_is_refused(text):
    with pytest.raises(KilnError, match="such as 2/5"):
        Shard.parse(text)

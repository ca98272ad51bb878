"""Which capabilities a stage does without after a failure."""

import pytest

from pipeline.target.fallback import doing_without, with_suspects_from_log
from stages.protocol.failures import StageFailed, StageFailure


def failing(*faults):
    """Each fault is the capability whose absence avoids it, and then the capabilities on its stack."""

    def attempt(without):
        for culprit, *stack in faults:
            if culprit not in without:
                raise StageFailed(
                    StageFailure("crashed", suspects={name: "why" for name in stack if name not in without})
                )
        return {*without}

    return attempt


def test_an_innocent_suspect_is_switched_on_again():
    assert doing_without(failing(("outer", "inner", "outer")))[0] == {"outer"}


def test_two_wings_that_fail_in_the_same_words_are_both_found():
    assert doing_without(failing(("first", "first"), ("second", "second", "third")))[0] == {"first", "second"}


def test_a_failure_that_no_suspect_causes_is_raised():
    with pytest.raises(StageFailed, match="crashed"):
        doing_without(failing(("the model", "inner", "outer")))


def suspects_of(log, *callers, start=0):
    modules = ("accelerate/relinking", "compile/unit", *callers, "process/stage_process")
    frames = "".join(f'  File "/a/stages/{name}.py", line 1 in f\n' for name in modules)
    log.write_text(f"Current thread 0x1 (most recent call first):\n{frames}\n")
    return [*with_suspects_from_log(StageFailure("crashed"), log, start).suspects]


def test_a_crash_in_a_compile_s_kernels_suspects_our_options_unless_it_is_a_twin_s(tmp_path):
    assert suspects_of(tmp_path / "log") == ["relinking", "kernel options", "CUDA kernels"]
    assert suspects_of(tmp_path / "log", "twin/validate", "process/child") == ["relinking"]


def test_an_earlier_attempt_s_stack_is_not_read(tmp_path):
    assert suspects_of(tmp_path / "log", start=10) == []

"""How the probe finds the capabilities that make a trial fail."""

import itertools

import pytest

from modelkiln_runtime.errors import KilnError
from stages.probe.stage import _those_that_pass
from stages.probe.trial import TRIED_IN_A_BUILD
from stages.protocol.capabilities import Capabilities
from stages.protocol.failures import StageFailed, StageFailure

ALL = Capabilities({})


def test_any_one_or_two_at_fault_are_found_and_the_last_trial_that_passed_had_all_the_others():
    for faulty in itertools.combinations_with_replacement(TRIED_IN_A_BUILD, 2):
        passed = []

        def attempt(allowed, faulty=faulty, passed=passed):
            if any(each in allowed for each in faulty):
                raise StageFailed(StageFailure("planted"))
            passed.append(allowed.names)
            return {}

        found = _those_that_pass(attempt, ALL, TRIED_IN_A_BUILD)
        assert found.names == ALL.without(dict.fromkeys(faulty, "")).names == passed[-1]


def test_a_failure_that_does_not_come_again_is_not_overlooked():
    calls = itertools.count()

    def attempt(allowed):
        if next(calls) == 0:
            raise StageFailed(StageFailure("wrong values"))
        return {}

    with pytest.raises(KilnError, match=r"wrong values.*not reliable"):
        _those_that_pass(attempt, ALL, TRIED_IN_A_BUILD)

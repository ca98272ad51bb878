"""A run's validations as JUnit XML, for CI."""

import re
from collections.abc import Mapping
from xml.etree import ElementTree

from modelkiln_runtime.files import write_durably
from pipeline.execute.outcome import Outcome, State

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write(path: str, outcomes: Mapping[str, Outcome]) -> None:
    """A test case for each validation, and for any other step that failed. With no validation, there is no file."""
    if not any(name.startswith("validate:") for name in outcomes):
        return
    cases = {
        name: each for name, each in outcomes.items() if name.startswith("validate:") or each.state is State.FAILED
    }
    states = [outcome.state for outcome in cases.values()]
    counts = {"tests": len(cases), "failures": states.count(State.FAILED), "skipped": states.count(State.SKIPPED)}
    suite = ElementTree.Element("testsuite", {name: str(count) for name, count in counts.items()}, name="modelkiln")
    for name, outcome in cases.items():
        case = ElementTree.SubElement(suite, "testcase", classname=name.split(":")[1], name=name)
        case.set("time", f"{outcome.seconds:.3f}")
        if outcome.state is State.FAILED:
            ElementTree.SubElement(case, "failure", message=_NOT_XML.sub("?", outcome.cause or ""))
        elif outcome.state is State.SKIPPED:
            ElementTree.SubElement(case, "skipped", message="the build stopped, or a step that it needs failed")
    write_durably(path, ElementTree.tostring(suite, "utf-8", xml_declaration=True))

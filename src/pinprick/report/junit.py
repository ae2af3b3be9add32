"""A gate's verdict, and its JUnit XML form for CI systems.

Only the standard library is imported here, so that a failed import can still be reported.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

type VerdictStatus = Literal["passed", "skipped", "failure", "error"]

_INVALID_XML_PATTERN = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_COUNT_ATTRIBUTES = {"failure": "failures", "error": "errors", "skipped": "skipped"}


class Verdict(NamedTuple):
    name: str
    """Has no result or path in it, since CI systems track a test by its name."""
    status: VerdictStatus
    """JUnit's terms: "skipped" is no gate, and "error" is a gate that could not decide."""
    message: str

    @classmethod
    def without_gate(cls, name: str, option: str, is_complete: bool) -> "Verdict":
        """Never "passed", which a reader would take for evidence of robustness."""
        if is_complete:
            return cls(name, "skipped", f"No gate was applied. Add {option}.")
        return cls(name, "error", "A run is incomplete.")


def format_junit(verdicts: Sequence[Verdict], details: str = "") -> str:
    """One test case per verdict, each with `details` as its output."""
    counts = {"tests": str(len(verdicts))} | {
        attribute: str(sum(verdict.status == status for verdict in verdicts))
        for status, attribute in _COUNT_ATTRIBUTES.items()
    }
    root = ElementTree.Element("testsuites", {"name": "pinprick", **counts})
    suite = ElementTree.SubElement(root, "testsuite", root.attrib)
    for name, status, message in verdicts:
        case = ElementTree.SubElement(suite, "testcase", classname="pinprick", name=name)
        if status != "passed":
            ElementTree.SubElement(case, status, message=message).text = message
        ElementTree.SubElement(case, "system-out").text = details or message
    ElementTree.indent(root)
    document = ElementTree.tostring(root, "unicode")
    document = _INVALID_XML_PATTERN.sub(lambda match: ascii(match[0])[1:-1], document)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{document}\n'

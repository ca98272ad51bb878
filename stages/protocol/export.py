"""What an export's validation leaves for the release."""

from dataclasses import dataclass

from modelkiln_runtime.format.manifest import ExportEntry


@dataclass(frozen=True)
class Verdict:
    entry: ExportEntry
    files: dict[str, str]  # the sha256 of each file that was validated
    sources: dict[str, str]  # and of each ONNX file that it was made from

"""openpilot 0.9.9 and 0.10: each network as it is, beside its metadata. The fork warps, and keeps the history."""

from collections.abc import Sequence

from stages.export.format import Jit, Pickle, Subject
from stages.forks.openpilot.layout import OpenpilotLayout


class Bare(OpenpilotLayout):
    def units(self, components: Sequence[str], warps: Sequence[str]) -> Sequence[str]:
        return components

    def chunked(self) -> tuple[str, ...]:
        return ()

    def check(self, subject: Subject) -> None:
        super().check(subject)
        self.need_family(subject.wiring, "split", "multi_policy", "supercombo", "recurrent")

    def files(self, subject: Subject) -> dict[str, Pickle]:
        files = {}
        for name, interface in subject.wiring.interfaces.items():
            stem = f"{self.prefix(subject)}driving_{name}"
            files[f"{stem}_tinygrad.pkl"] = Pickle(Jit(name), self.container or "plain")
            files[f"{stem}_metadata.pkl"] = Pickle(interface.metadata)
        return files

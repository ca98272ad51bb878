"""`shard=2/5`: a share of the models. It goes by a model's name alone, so adding one moves no other."""

import hashlib
import re
from dataclasses import dataclass
from typing import Self

from modelkiln_runtime.errors import KilnError


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise KilnError(f"shard is a share such as 2/5, counted from 1, not {text!r}")
        return cls(int(match[1]), int(match[2]))

    def has(self, model: str) -> bool:
        return int.from_bytes(hashlib.sha256(model.encode()).digest()) % self.count == self.number - 1

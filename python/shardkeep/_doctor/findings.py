"""What a check has found, as src/doctor/finding.h has it."""

import enum
from typing import NamedTuple


class Severity(enum.IntEnum):
    OK = 0
    SKIPPED = 1
    WARNING = 2
    PROBLEM = 3


class Finding(NamedTuple):
    check: str
    severity: Severity
    found: str
    advice: str = ""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__

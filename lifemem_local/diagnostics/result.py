"""The result of one check of `doctor`."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class DiagnosticResult:
    topic: str
    detail: str
    fix: str = ""  # Empty if the check passed.

    def require(self, condition: bool, fix: str) -> DiagnosticResult:
        """Return this result, marked as failed with `fix` if `condition` is false."""
        return self if condition else replace(self, fix=fix)

"""The test suite. docs/architecture.md says what each folder holds."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
# Outside test data. Tests that read it skip, with a reason, where it is absent.
SHARED = ROOT.parent / "shared"

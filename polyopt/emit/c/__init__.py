"""Print lowered IR as C."""

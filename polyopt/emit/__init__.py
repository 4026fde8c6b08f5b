"""Print lowered IR as source code."""

"""The simplifier and its statement-level passes."""

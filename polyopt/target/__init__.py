"""Descriptions of target hardware."""

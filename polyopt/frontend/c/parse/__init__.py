"""Preprocess and parse C files, and locate their regions."""

"""Scheduling strategies for contractions and blocked factorizations."""

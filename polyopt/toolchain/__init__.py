"""Find the C compiler, probe its features, and build shared libraries."""

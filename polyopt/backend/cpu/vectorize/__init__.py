"""Inner-loop and outer-loop vectorization."""

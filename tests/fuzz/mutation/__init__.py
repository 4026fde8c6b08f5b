"""A fuzzer mode that refactors realistic kernels at random, keeping the edits that do not change the result."""

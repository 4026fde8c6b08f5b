"""A differential fuzzer: random programs, compiled and compared with the interpreter or with the C compiler."""

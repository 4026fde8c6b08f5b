"""The semantics of operators, subscripts and assignments on numbers and arrays."""

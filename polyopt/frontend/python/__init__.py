"""The Python and NumPy front end. Its exports are imported lazily, so that a warm start does not import isl."""

lazy from polyopt.frontend.python.lower_function import lower_for_types, lower_python_function

__all__ = ["lower_for_types", "lower_python_function"]

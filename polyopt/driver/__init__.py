"""The pass pipelines, and the specialization of a function for one call."""

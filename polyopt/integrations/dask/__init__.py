"""Run a kernel on the blocks of Dask arrays."""

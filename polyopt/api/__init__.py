"""The public interface: `jit`, `Kernel`, `Program` and the scheduling methods."""

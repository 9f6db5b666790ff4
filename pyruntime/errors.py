"""The exceptions that pyruntime raises."""


class PyruntimeError(RuntimeError):
    """The base of every error that pyruntime raises."""


class InvalidArgument(PyruntimeError, ValueError):
    """A bad argument. The message names it, what was expected and what came."""


class OutOfMemory(PyruntimeError, MemoryError):
    """An allocation does not fit. The message gives the needed and the free bytes."""


class MissingDependency(PyruntimeError):
    """An optional package, or the GPU, is absent. The message gives the fix."""


class QueueFull(PyruntimeError):
    """The executor has no room for this request now. It will, once others have finished."""

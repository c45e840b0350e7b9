"""The errors that a user can act on. Any other exception is a bug."""


class AcclimateError(Exception):
    """Base class. The message names the cause and, where there is one, the remedy."""


class ModelError(AcclimateError):
    """A model can't be loaded or exported."""


class BundleError(AcclimateError):
    """A bundle is missing, damaged or from a newer release."""


class StateError(AcclimateError):
    """A saved state is damaged, is for another model, or can't be written."""


class InputError(AcclimateError):
    """A source, frame, output path or option is unusable."""


class EngineError(AcclimateError):
    """An engine can't run here, or gave wrong results."""


class SidecarError(AcclimateError):
    """The learning process failed."""


class ClusterError(AcclimateError):
    """Ray is missing or out of reach, or its workers fail."""


class CalibrationError(AcclimateError):
    """A precision costs too much accuracy on this model."""


def first_line(error: BaseException) -> str:
    """What a library's exception says, cut to fit inside one of our messages."""
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return text.splitlines()[0][:300]

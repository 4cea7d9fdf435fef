"""The one exception that stands for a mistake the user can mend."""


class AcclimateError(ValueError):
    """A request was refused. The message names the value and the remedy."""

"""The time of one kernel or one collective, and the constants behind it."""

__all__: list[str] = []

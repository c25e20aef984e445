"""The time of one kernel or one collective, and the constants behind it."""

"""The base class of features. Its names are MindSpeed's, so that a feature of theirs ports easily."""

from argparse import ArgumentParser
from typing import Any

from shardwise.errors import InputError, flag
from shardwise.patching.patch_manager import PatchManager

LEVELS = (0, 1, 2)


class Feature:
    """Flags, checks and patches that are switched on together. Override the hooks that you need.

    `feature_name` is also the argument that switches the feature on. Level 0 is always on; a feature of
    level 1 or 2 needs its argument, and an `--optimization-level` at least as high.
    """

    def __init__(self, feature_name: str, optimization_level: int = 2) -> None:
        self.feature_name = feature_name.strip().lower().replace("-", "_")
        self.optimization_level = optimization_level
        if optimization_level not in LEVELS:
            raise InputError(f"{self.feature_name}: the level is {optimization_level!r}; use 0, 1 or 2")

    def is_need_apply(self, args: Any) -> bool:
        """Whether to register this feature's patches."""
        allowed = self.optimization_level <= getattr(args, "optimization_level", LEVELS[-1])
        return self.optimization_level == 0 or (allowed and self._is_set(args))

    def register_args(self, parser: ArgumentParser) -> None:
        """Adds flags. It is called for each parser: the early one, and the program's own."""

    def pre_register_patches(self, patch_manager: PatchManager, args: Any) -> None:
        """Records the patches that must be in place before the patched library is imported."""

    def register_patches(self, patch_manager: PatchManager, args: Any) -> None:
        """Records the other patches. Both hooks run again when the final arguments are known."""

    def pre_validate_args(self, args: Any) -> None:
        """Hides values that the library's validation would refuse."""

    def post_validate_args(self, args: Any) -> None:
        """Restores the hidden values, even if validation failed."""

    def validate_args(self, args: Any) -> None:
        """Makes the feature's own checks, once every feature has restored its values."""

    def incompatible_check(self, global_args: Any, check_args: str) -> None:
        """Refuses this feature together with the argument named `check_args`."""
        if self._is_set(global_args) and getattr(global_args, check_args, None):
            raise InputError(f"{flag(self.feature_name)} does not work with {flag(check_args)}: drop one")

    def dependency_check(self, global_args: Any, check_args: str) -> None:
        """Refuses this feature without the argument named `check_args`."""
        if self._is_set(global_args) and not getattr(global_args, check_args, None):
            raise InputError(f"{flag(self.feature_name)} needs {flag(check_args)}: add it")

    @staticmethod
    def add_parser_argument_choices_value(
        parser: ArgumentParser, argument_name: str, new_choice: Any
    ) -> None:
        """Lets a flag take one more value. The early parser lacks the library's flags, and is unchanged."""
        for action in parser._actions:
            if argument_name in action.option_strings and action.choices and new_choice not in action.choices:
                action.choices = [*action.choices, new_choice]

    def _is_set(self, args: Any) -> bool:
        return bool(getattr(args, self.feature_name, None))

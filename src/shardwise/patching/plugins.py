"""Features that other packages offer through entry points."""

from importlib.metadata import entry_points

from shardwise.errors import InputError
from shardwise.patching.feature import Feature


def installed_features(group: str) -> list[Feature]:
    """The features of an entry point group, sorted by entry name so that every rank has one order."""
    features = []
    for entry in sorted(entry_points(group=group), key=lambda entry: (entry.name, entry.value)):
        source = f"the entry point {entry.name} = {entry.value} in {group}"
        try:
            feature = entry.load()()
        except Exception as error:
            raise InputError(f"{source} failed ({error!r}): mend or uninstall its package") from error
        if not isinstance(feature, Feature):
            raise InputError(f"{source} gave {feature!r}: it must name a subclass of Feature")
        features.append(feature)
    return features

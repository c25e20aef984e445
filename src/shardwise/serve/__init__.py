"""The functions behind `shardwise serve`. They take the commands' options, and return what those print."""

"""Records on disk: our own, and those of debug builds and other tools."""

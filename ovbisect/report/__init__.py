"""Each format is a function of the Report."""

"""An export as one pipeline: from a text, a picture or a sound to the calls of each of its models, and back to text."""

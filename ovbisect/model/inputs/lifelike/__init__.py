"""Generated inputs that look like pictures, sound and text.

A trained model loses another share of its output to rounding on white noise than on what it was trained for, often by
a factor of several. `choosing.py` tells what an input is meant to hold, and the other modules make such values.

A gate's baseline holds sketches of these values. Any change to them needs a new `GENERATOR`.
"""

"""From texts, pictures or sound to a model's inputs, and from its outputs to answers.

These files are copied into every ``run.py``, so they import only each other, each name stands once among them, and
a library is imported only when an item needs it.
"""

#: In the order in which they are joined.
FILES = ("encoder", "texts", "pictures", "sound", "decoding", "predictor", "choosing", "loop", "generator")

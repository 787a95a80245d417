"""Find out, by running it, which op works in which dtype on which device and backend.

Every pytest run imports this package for its plugin, so it imports nothing itself.
"""

__version__ = "0.1.0"

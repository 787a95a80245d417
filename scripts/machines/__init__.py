"""Each module reads one library's own table of what a device has."""

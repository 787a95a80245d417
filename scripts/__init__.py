"""For maintainers: they write the data that ships with the package."""

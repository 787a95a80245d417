"""The model and the inputs that the user names, whatever their kind."""

"""The MODEL and --inputs that the user names, whatever their kind."""

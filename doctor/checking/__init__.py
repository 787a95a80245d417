"""Which paths a model can take, and which of its nodes block the others."""

"""The ways to run a cell other than one plain forward pass."""

BACKWARD, AUTOCAST, COMPILE, EDGES = "backward", "autocast", "compile", "edges"
#: In these, the gradients are compared too.
TRAINING = (BACKWARD, AUTOCAST, COMPILE)
MODES = (*TRAINING, EDGES)
#: What a filter calls the plain pass, whose cells have no mode.
FORWARD = "forward"

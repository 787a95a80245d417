"""From a pasted log to its causes: read it in pieces, find known wordings, and weigh them together."""

"""What the pool and its workers agree on.

A request is one line of JSON: a list of ``["module:function", {arguments}]``. Each of those jobs is
answered by one line, ``MARK`` and then ``{"value": ...}`` or ``{"status": ..., "message": ...}``.
Other lines come from start-up hooks and wrapper scripts, and mean nothing.
"""

MARK = b"@optdoctor "

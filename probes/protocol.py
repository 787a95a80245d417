"""What the pool and its workers agree on.

A request is one line of JSON: a list of calls, each ``[owner, function, args, kwargs]``. The owner is a module's name
or an object. Each call is answered by one line: ``MARK`` and then its ``Reply``. Values are in ``api.wire``'s form.
Before that, a job may send lines of ``PROGRESS`` and a text. Other lines come from start-up hooks and wrapper scripts,
and mean nothing.
"""

MARK = b"@optdoctor "
PROGRESS = b"@optdoctor-progress "

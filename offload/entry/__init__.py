"""The entry points: each operation's rules, on plain structs.

Nothing here touches a Python object or needs the GIL, so any compiled code can call it. The front ends above
only read their arguments into these structs, and turn a failure into an exception.
"""

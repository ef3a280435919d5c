"""All that a task and the engine say to each other. It imports nothing else of this package.

The task sends `Open`, one request, and perhaps `Renewal` or `Cancel`. The engine sends its
reports, and then one result or one `Failure`. Between processes, each side first sends `GREETING`.
"""

#: Raised with every change to a message, since a pod's image may be of another release.
VERSION = 7
#: These words never change, so that any two releases can tell each other's version.
GREETING_WORDS = b"sqlmesh-dag-generator protocol "
GREETING = b"%s%d\n" % (GREETING_WORDS, VERSION)

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
#: How long cancelled work gets to end. Python code in a model cannot be cancelled, and Airflow 3
#: kills a task five seconds after it has asked it to stop.
GRACE_SECONDS = 3

"""Dead letters for a sink that stores the cursor in a transaction of its own.

That transaction and the state folder's commit cannot be one step. So the letters are first put aside in a
promise, with their cursor. If the job dies between the two, the next one finds that cursor in the sink, and
commits the letters. With any other cursor, their records will be read again, and the promise is dropped.
"""

from __future__ import annotations

from streamrec.commit import _dead_letters
from streamrec.commit._commit_log import CommitLog, Enclosure
from streamrec.commit._commit_log_format import seal
from streamrec.pipeline._cursor import Cursor


def promise(log: CommitLog, cursor: Cursor) -> None:
    """Put aside the dead letters of the log's enclosure."""
    head = f"{log.state.letter_files} {cursor.to_json(since=log.state.cursor)}\n"
    content = seal(head.encode() + _dead_letters.encode(log.enclosure.letters))
    log.destination.create(log.destination.in_log("promise"), content)


def settle_promise(log: CommitLog, stored: Cursor | None) -> None:
    """Keep the promise, if there is one for the cursor that the sink has `stored`. Then remove it."""
    name = log.destination.in_log("promise")
    if not log.destination.exists(name):
        return
    if stored is not None and (content := log.destination.read(name)):
        body = content.partition(b"\n")[2]
        head, _, letters = body.partition(b"\n")
        number, _, text = head.partition(b" ")
        is_open = seal(body) == content and int(number) == log.state.letter_files
        if is_open and Cursor.from_json(text, base=log.state.cursor) == stored:
            log.enclosure = Enclosure(_dead_letters.decode(letters, log.destination.path_of(name)))
            log.commit(stored)
            log.publish()
    log.destination.delete(name)

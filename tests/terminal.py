"""A command of `sweep` on a real terminal, which it controls as a login shell's command would."""

import fcntl
import os
import pty
import select
import termios


class Terminal:
    def __init__(self, project, *arguments):
        self._ours, theirs = pty.openpty()
        self.unread = ""
        self._process = project.start(
            *arguments,
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()

    def hang_up(self):
        if self._ours is not None:
            os.close(self._ours)
            self._ours = None
        return self._process.wait(60)

    def read_until(self, text):
        """What was printed since the last call, up to the text."""
        while text not in self.unread:
            assert select.select([self._ours], [], [], 60)[0], self.unread
            try:
                self.unread += os.read(self._ours, 9999).decode(errors="replace")
            except OSError:
                raise AssertionError(f"it ended without {text!r}: {self.unread}") from None
        before, _, self.unread = self.unread.partition(text)
        return before

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def exit_code(self):
        return self._process.wait(60)

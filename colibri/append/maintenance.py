"""The work that follows a commit: rollback detection, signing and saving the projections."""

from functools import partial

from colibri.append.appender import Appender
from colibri.append.batch import AppendEvents
from colibri.checkpoints.rollback_detection import detect_rollback
from colibri.checkpoints.signer import sign_log
from colibri.core.entries import NOTICED, Loss
from colibri.core.errors import Busy, ColibriError, NotAnchored
from colibri.core.logs import get_logger
from colibri.projections.reader import LogReader

logger = get_logger("append")


class Maintenance:
    """Tracks and runs pending maintenance. A failed step is logged, and recording continues.

    Call `on_append` after each commit, then `run` until it returns False. A caller with several
    connections can call the three steps of `run` itself, to sign without blocking its writer.
    """

    def __init__(self, min_projection_lag: int = 0) -> None:
        """The projections are saved only if `min_projection_lag` events are past their cursor."""
        self._min_projection_lag = min_projection_lag
        self.signing_error: ColibriError | None = None
        """The error of the last attempt to sign, or None if it succeeded."""
        self._has_unsigned_commits = False
        self.needs_signing = False
        self.needs_saving = False

    @property
    def is_pending(self) -> bool:
        return self.needs_signing or self.needs_saving or self._has_unsigned_commits

    @property
    def is_signing_stopped(self) -> bool:
        """Whether the last attempt to sign failed for a reason that an operator must resolve."""
        return isinstance(self.signing_error, NotAnchored)

    def on_append(self, save_projections: bool = True) -> None:
        self.needs_signing = self._has_unsigned_commits = True
        if save_projections:
            self.needs_saving = True

    def run(self, appender: Appender) -> bool:
        """Run each pending step on `appender`'s connection, and return whether any remains."""
        self.check_commits(appender)
        if self.needs_signing:
            self.sign_events(appender.reader)
        if self.needs_saving:
            self.save_projections(appender)
        return self.is_pending

    def check_commits(self, appender: Appender) -> None:
        """Append a loss event if an unsigned commit was rolled back, so that verification fails."""
        commits = appender.conn.unsigned_commits
        try:
            if commits:
                check = detect_rollback(appender.reader, commits)
                if check.unreported_size:
                    loss = partial(Loss, cause=NOTICED, lost_size=check.unreported_size)
                    appender.commit_request(AppendEvents((loss, None)))
                # The presence of the latest commit implies the presence of all earlier ones.
                latest = max(commits.keys() - check.lost_commits, default=(0, b""))
                unsigned = {latest: commits[latest]} if latest[0] > check.signed_size else {}
                commits.clear()
                commits.update(unsigned)
        except ColibriError as error:
            logger.debug("Rollback detection failed and will be retried: %s", error)
        self._has_unsigned_commits = bool(commits)

    def sign_events(self, reader: LogReader) -> None:
        """Save a checkpoint of the whole log, if this machine is its signer."""
        self.needs_signing = False  # cleared first, because another thread may append meanwhile
        try:
            sign_log(reader, wait_for=0)
        except ColibriError as error:
            self.on_signing_error(error)
        else:
            self.signing_error = None

    def on_signing_error(self, error: ColibriError) -> None:
        """Log `error` unless it is a duplicate; schedule a retry unless an operator must act."""
        if not isinstance(error, NotAnchored):
            self.needs_signing = True
        if not self.signing_error or error.code != self.signing_error.code:
            logger.warning("No checkpoint was saved. %s", error)
        self.signing_error = error

    def save_projections(self, appender: Appender) -> None:
        self.needs_saving = False
        lag = appender.reader.size - appender.reader.cursor
        if lag >= self._min_projection_lag and not try_save_projections(appender):
            self.needs_saving = True


def try_save_projections(appender: Appender) -> bool:
    """Save the projections; return False if the store is busy. Reads are correct either way."""
    try:
        appender.reader.save_projections()
    except Busy as error:
        logger.debug("Saving the projections was postponed: %s", error)
        return False
    except ColibriError as error:
        logger.warning("The projections were not saved: %s", error)
    return True
